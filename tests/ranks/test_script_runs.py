"""The ranks of a script make one whole run, under mpiexec and under torchrun."""

from pathlib import Path

import numpy as np
import pytest
from support import run_script, run_under_torchrun, wait_until

import nbdist
from nbdist.tracking import store

pytestmark = pytest.mark.one_host


def load_all_runs():
    return [store.load_run(path) for path in sorted(Path().rglob("*.sqlite"))]


def list_values(run, metric="x"):
    return {rank: run.series(metric, rank)[1].tolist() for rank in run.ranks(metric)}


def test_ranks_without_common_directory_make_whole_runs():
    result = run_script(
        """
        import os, nbdist
        rank = nbdist.rank()
        os.mkdir(f"host {rank}"), os.chdir(f"host {rank}")
        run = nbdist.start_run("first")
        for step in range(30_000): nbdist.log(x=step + rank)
        nbdist.end_run()
        assert run.latest("x") == {0: 29_999, 1: 30_000}
        if rank: nbdist.log(x=5)
        """,
        ranks=2,
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert not list(Path("host 1").iterdir())
    default_run, started_run = load_all_runs()
    assert (default_run.status, list_values(default_run)) == ("finished", {1: [5]})
    assert (started_run.status, started_run.activity[1].state) == ("finished", "finished")
    for rank in range(2):
        np.testing.assert_array_equal(started_run.series("x", rank)[1], np.arange(30_000) + rank)


@pytest.mark.slow
def test_failure_of_rank_that_never_logs_fails_run():
    run_script("import nbdist\nassert nbdist.rank() == 0\nnbdist.log(x=1)", ranks=2)
    [run] = nbdist.runs()
    assert (run.status, list_values(run)) == ("failed", {0: [1]})


@pytest.mark.slow
@pytest.mark.parametrize("thread_level", ["single", "multiple"])
def test_points_survive_users_mpi_finalize(thread_level):
    result = run_script(
        f"""
        import mpi4py; mpi4py.rc.thread_level = {thread_level!r}
        from mpi4py import MPI
        import nbdist
        for step in range(20_000): nbdist.log(x=nbdist.rank())
        MPI.Finalize()
        nbdist.log(x=7)
        """,
        ranks=2,
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("as a separate run") == 1
    assert sorted((run.status, *list_values(run).items()) for run in nbdist.runs()) == [
        ("finished", (0, [0] * 20_000 + [7]), (1, [1] * 20_000)),
        ("finished", (1, [7])),
    ]


@pytest.mark.slow
def test_torchrun_ranks_make_whole_runs_even_after_writer_has_exited():
    result = run_under_torchrun("""
        import os, time, psutil, nbdist
        rank = int(os.environ["RANK"])
        os.mkdir(f"output {rank}"), os.chdir(f"output {rank}")
        while rank and len(psutil.Process().parent().children()) > 1: time.sleep(0.05)
        nbdist.start_run(None if rank else "first")
        for step in range(3): nbdist.log(x=10 * rank + step)
        nbdist.end_run()
        nbdist.log(x=rank)
        assert rank == 0
    """)
    assert "AssertionError" in result.stderr
    runs = {run.spans_cells: run for run in load_all_runs()}
    assert len(list(Path("output 0").rglob("*.sqlite"))) == len(load_all_runs()) == 2
    assert (runs[True].name, runs[True].status, runs[True].world_size) == ("first", "finished", 2)
    assert list_values(runs[True]) == {0: [0, 1, 2], 1: [10, 11, 12]}
    assert (runs[False].status, list_values(runs[False])) == ("failed", {0: [0], 1: [1]})


@pytest.mark.slow
def test_torchrun_saves_failure_before_terminating_writer():
    run_under_torchrun("""
        import os, time, nbdist
        nbdist.start_run()
        if os.environ["RANK"] == "0": time.sleep(100)
        for step in range(500_000): nbdist.log(x=step)
        1 / 0
    """)
    [run] = nbdist.runs()
    assert (run.status, list_values(run)) == ("failed", {1: list(range(500_000))})


@pytest.mark.slow
def test_conflicting_edits_keep_value_of_rank_0():
    source = "import nbdist\nnbdist.start_run().params['seed'] = nbdist.rank()\nnbdist.end_run()"
    assert run_script(source, ranks=2).stderr.count("differs by rank") == 1
    assert nbdist.runs()[0].params == {"seed": 0}


@pytest.mark.slow
def test_run_is_not_finished_if_rank_that_never_logs_is_killed():
    source = """
        import os, time, nbdist
        if nbdist.rank() == 0:
            nbdist.log(x=1)
        else:
            def has_rank_0_exited(run):
                return 0 in run.activity and run.activity[0].state == "finished"
            while not any(map(has_rank_0_exited, nbdist.runs())): time.sleep(0.05)
            os.kill(os.getpid(), 9)
    """
    assert run_script(source, ranks=2).returncode != 124  # the exit status of `timeout`
    [run] = nbdist.runs()
    wait_until(lambda: store.load_run(store.get_run_path(run.id)).status != "running")
    assert (nbdist.runs()[0].status, list_values(run)) == ("killed", {0: [1]})


@pytest.mark.slow
def test_start_run_on_one_rank_raises():
    source = "import nbdist\nif nbdist.rank() == 0: nbdist.start_run()\nnbdist.log(x=1)"
    result = run_script(source, ranks=2)
    assert "start_run() at line 2 cannot complete: rank 1 finished without" in result.stderr
    [run] = nbdist.runs()
    assert (result.returncode, run.status, list_values(run)) == (1, "failed", {1: [1]})
