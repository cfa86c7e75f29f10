"""A run's status, arguments and owner are true, however its cell, script or kernel ends."""

import threading

import pytest
from support import get_failures, run_script, wait_until

import nbdist
from nbdist.tracking import store

pytestmark = pytest.mark.one_host


def load_stored_run(run):
    return store.load_run(store.get_run_path(run.id))


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("sys.exit('diverged')", "failed"),
        ("try: sys.exit(0)\nfinally: nbdist.end_run()", "finished"),
        pytest.param("raise SystemExit(3)", "failed", marks=pytest.mark.slow),
        pytest.param("try: sys.exit(1)\nexcept SystemExit: 0", "finished", marks=pytest.mark.slow),
        pytest.param("signal.raise_signal(signal.SIGINT)", "interrupted", marks=pytest.mark.slow),
    ],
)
def test_status_follows_script_exit(ending, status):
    run_script(f"import nbdist, signal, sys\nnbdist.start_run()\nnbdist.log(x=1)\n{ending}")
    assert [run.status for run in nbdist.runs()] == [status]


def test_differing_start_run_arguments_raise_on_all_ranks(two_rank_cluster):
    for arguments, message in [
        ("nbdist.rank()", "name is '0' on rank 0, but '1' on rank 1"),
        ("params={'a': {'lr': nbdist.rank()}}", "params['a']['lr'] is 0 on rank 0, but 1 on"),
    ]:
        failures = get_failures(two_rank_cluster, f"nbdist.start_run({arguments})")
        assert [message in failures[rank].message for rank in (0, 1)] == [True, True]
    assert not nbdist.runs()
    two_rank_cluster.execute(
        "nbdist.start_run(None if nbdist.rank() else 'a', params={'f': lambda: 0})"
    )
    assert nbdist.last_run().name == "a"


def test_edits_of_kernel_and_ranks_add_up(two_rank_cluster):
    two_rank_cluster.execute(
        "run = nbdist.start_run(params={'files': ['a']}); run.params[nbdist.rank()] = 'early'"
    )
    run = nbdist.last_run()
    run.name, run.params["kernel"] = "renamed", 1
    two_rank_cluster.execute("if nbdist.rank(): run.params['files'].append('b')")
    expected = {"files": ["a", "b"], 0: "early", 1: "early", "kernel": 1}
    two_rank_cluster.execute(f"assert (run.name, run.params) == ('renamed', {expected})")
    failures = get_failures(
        two_rank_cluster, "run.params['x'] = run.params; nbdist.log(y=1); nbdist.end_run()"
    )
    assert "contains itself" in failures[0].message
    stored = load_stored_run(run)
    assert (stored.name, stored.params, stored.latest("y")) == ("renamed", expected, {0: 1, 1: 1})


def test_conflicting_edits_are_reported(two_rank_cluster, capsys):
    run = nbdist.start_run()
    two_rank_cluster.execute(
        "run = nbdist.last_run(); run.name = str(nbdist.rank())\n"
        "run.params.update(seed=nbdist.rank(), lr=float('nan'))"
    )
    assert (run.name, run.params["seed"]) == ("0", 0)
    notices = capsys.readouterr().err
    assert "run.params['seed'] differs by rank: {0: 0, 1: 1}" in notices
    assert notices.count("differs by rank") == 2


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("1 / 0", "failed"),
        ("nbdist.log(x=1); assert nbdist.rank() == 0; nbdist.end_run()", "failed"),
        ("nbdist.log(x=1); nbdist.end_run(); 1 / 0", "finished"),
        ("nbdist.log(x=1); raise KeyboardInterrupt", "interrupted"),
    ],
)
def test_status_follows_failed_cell(two_rank_cluster, code, status):
    run = nbdist.start_run()
    get_failures(two_rank_cluster, code)
    nbdist.end_run()
    assert load_stored_run(run).status == status


def test_automatic_step_continues_between_kernel_and_rank(two_rank_cluster):
    run = nbdist.start_run()
    for _ in range(2):
        two_rank_cluster.execute("nbdist.log(x=1)")
        nbdist.log(x=2)
    assert run.series("x")[0].tolist() == [0, 1, 2, 3]


def test_kernel_run_belongs_to_first_cluster_that_logs(two_rank_cluster, three_rank_cluster):
    run = nbdist.start_run("kernel")
    three_rank_cluster.execute("pass")
    two_rank_cluster.execute("nbdist.log(x=1)")
    three_rank_cluster.options(name="cell").execute("nbdist.log(x=2)")
    three_rank_cluster.execute("nbdist.start_run('ranks')")
    two_rank_cluster.execute("nbdist.log(x=1)")
    nbdist.end_run()
    three_rank_cluster.execute("nbdist.log(x=3); nbdist.end_run()")
    values = {run.name: run.to_pandas()["value"].tolist() for run in nbdist.runs()}
    assert values == {"kernel": [1] * 4, "cell": [2] * 3, "ranks": [3] * 3}
    assert run.status == "finished"


def test_run_that_ends_during_its_cell_is_interrupted(two_rank_cluster, tmp_path):
    run = nbdist.start_run()
    code = "import os, time\nnbdist.log(x=1)\nwhile not os.path.exists('end'): time.sleep(0.01)"
    thread = threading.Thread(target=two_rank_cluster.execute, args=[code])
    thread.start()
    try:
        wait_until(lambda: code in run.source)
        nbdist.end_run()
    finally:
        (tmp_path / "end").touch()
        thread.join()
    assert load_stored_run(run).status == "interrupted"


@pytest.mark.slow
def test_dead_rank_fails_run_and_next_cluster_continues_it(private_cluster, two_rank_cluster):
    run = nbdist.start_run()
    private_cluster.execute("nbdist.log(x=1)")
    get_failures(private_cluster, "import os; os._exit(1)")
    private_cluster.stop()
    assert run.final_status == "failed"
    two_rank_cluster.execute("nbdist.log(x=2)")
    nbdist.end_run()
    assert (run.status, run.series("x", 1)[0].tolist()) == ("finished", [0, 1])


@pytest.mark.slow
def test_exit_of_rank_that_never_logs_fails_run():
    run_script(
        """
        import sys, nbdist
        if nbdist.rank() == 0:
            nbdist.log(x=1)
        nbdist.barrier()
        sys.exit(nbdist.rank())
        """,
        ranks=2,
    )
    assert [run.status for run in nbdist.runs()] == ["failed"]


@pytest.mark.slow
def test_kernel_shutdown_kills_only_open_run(private_kernel):
    private_kernel.run_checked("nbdist.log(x=1)")
    private_kernel.run_checked("nbdist.start_run(); nbdist.log(x=1)")
    private_kernel.manager.shutdown_kernel()
    assert [run.status for run in nbdist.runs()] == ["finished", "killed"]
