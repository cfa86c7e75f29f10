"""`start_run(resume=...)`, `with start_run()` and `Run.delete` on clusters and in scripts."""

import os
import subprocess
import sys

import pytest
from support import get_failures, read_comet_archive, run_script, run_under_torchrun, wait_until

import nbdist
from nbdist.tracking import store
from nbdist.tracking.run import Run

FIRST_PART = """
import nbdist
with nbdist.start_run("first", params={"lr": 0.1}) as run:
    for step in range(4):
        nbdist.log(loss=1.0, step=step)
        nbdist.log(count=1.0, note=nbdist.Text("first"))
"""
SECOND_PART = """
import nbdist
with nbdist.start_run(resume=RUN_ID, params={"epochs": 2}) as run:
    for step in range(2, 6):
        nbdist.log(loss=2.0, step=step)
    nbdist.log(count=2.0, note=nbdist.Text("second"))
"""


def format_second_part(run_id):
    return SECOND_PART.replace("RUN_ID", repr(run_id))


def load_stored_run(run_id):
    return store.load_run(store.get_run_path(run_id))


def list_points(run, metric, rank=0):
    steps, values = run.series(metric, rank)
    return list(zip(steps.tolist(), values.tolist(), strict=True))


def assert_both_parts(run, ranks):
    assert (run.name, run.status) == ("first", "finished")
    assert run.params == {"lr": 0.1, "epochs": 2}
    for rank in ranks:
        assert list_points(run, "loss", rank) == list(enumerate([1, 1, 2, 2, 2, 2]))
        assert list_points(run, "count", rank) == list(enumerate([1, 1, 1, 1, 2]))
        notes = [(step, note.text) for step, note in run.get_media("note", rank)]
        assert notes == list(enumerate(["first"] * 4 + ["second"]))


def check_cluster_resume(cluster):
    cluster.execute(FIRST_PART)
    run = nbdist.last_run()
    first_seconds = run.activity[1].seconds
    cluster.execute(format_second_part(run.id))
    for copy in nbdist.last_run(), load_stored_run(run.id):
        assert_both_parts(copy, [0, 1])
        assert "range(4)" in copy.source
        assert "range(2, 6)" in copy.source
        assert copy.activity[1].seconds > first_seconds

    with nbdist.start_run(resume=run) as resumed:
        assert resumed is run
        cluster.execute("nbdist.log(count=3.0); nbdist.log(loss=3.0, step=5)")
        with pytest.raises(nbdist.NbdistError, match="still open"):
            run.delete()
    for copy in run, load_stored_run(run.id):
        assert copy.status == "finished"
        assert list_points(copy, "count", 1)[-2:] == [(4, 2), (5, 3)]
        assert list_points(copy, "loss", 1)[-2:] == [(4, 2), (5, 3)]

    failing_cell = f"with nbdist.start_run(resume={run.id!r}):\n    1 / (1 - nbdist.rank())"
    assert list(get_failures(cluster, failing_cell)) == [1]
    assert load_stored_run(run.id).status == "failed"

    run.delete()
    cluster.execute("pass")
    assert (nbdist.runs(), nbdist.last_run()) == ([], None)
    assert os.listdir(store.get_runs_directory()) == [".gitignore"]

    cluster.execute(FIRST_PART + SECOND_PART.replace("RUN_ID", "run"))
    assert_both_parts(load_stored_run(nbdist.last_run().id), [0, 1])


def test_resume_and_delete_on_cluster(two_rank_cluster):
    check_cluster_resume(two_rank_cluster)


# With this timeout, a needless wait exceeds that of the test.
LONG_TIMEOUT = "import nbdist.tracking.takeover as takeover; takeover._SAVE_TIMEOUT_SECONDS = 600"
DELETE_IN_TURN = """
with nbdist.start_run() as run:
    nbdist.log(loss=1.0)
for rank in 1, 0:
    if rank == nbdist.rank():
        run.delete()
    nbdist.barrier()
"""


@pytest.mark.slow
def test_ranks_wait_only_for_their_own_writer(private_cluster):
    private_cluster.execute(f"import nbdist; {LONG_TIMEOUT}{DELETE_IN_TURN}")
    result = run_script(f"import nbdist; {LONG_TIMEOUT}{DELETE_IN_TURN}", ranks=2)
    assert result.returncode == 0, result.stderr
    assert nbdist.runs() == []
    store.RunFile(store.get_run_path((open_run := Run()).id)).save_run(open_run)
    source = f"import nbdist; {LONG_TIMEOUT}; nbdist.start_run(resume={open_run.id!r})"
    assert "being written" in get_failures(private_cluster, source)[0].message
    assert "being written" in run_script(source, ranks=2).stderr


def test_ranks_list_whole_runs_of_earlier_cells(two_rank_cluster):
    two_rank_cluster.execute("import nbdist; run = nbdist.start_run(); nbdist.log(x=nbdist.rank())")
    nbdist.end_run()
    listed = two_rank_cluster.run(lambda: [(run.status, run.latest("x")) for run in nbdist.runs()])
    assert listed == [[("finished", {0: 0, 1: 1})]] * 2


@pytest.mark.slow
def test_resume_and_delete_on_detached_cluster(cluster_registry):
    cluster = nbdist.Cluster(2, name="resume", detached=True)
    try:
        check_cluster_resume(cluster)
    finally:
        cluster.stop()


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["python", "mpiexec", "torchrun"])
def test_resume_in_script(launcher):
    def launch_script(source):
        if launcher == "torchrun":
            result = run_under_torchrun(source)
        else:
            result = run_script(source, ranks=2 if launcher == "mpiexec" else None)
        assert result.returncode == 0, result.stderr

    launch_script(FIRST_PART)
    [run] = nbdist.runs()
    launch_script(format_second_part(run.id) + FIRST_PART + SECOND_PART.replace("RUN_ID", "run"))
    assert len(nbdist.runs()) == 2
    for run in nbdist.runs():
        assert_both_parts(run, [0] if launcher == "python" else [0, 1])


@pytest.mark.slow
def test_exception_on_one_script_rank_leaves_block():
    result = run_script(FIRST_PART + "    1 / (1 - nbdist.rank()); nbdist.barrier()", ranks=2)
    assert "ZeroDivisionError" in result.stderr
    assert "MismatchError" not in result.stderr
    assert nbdist.runs()[-1].status == "failed"


@pytest.mark.slow
def test_one_of_several_resumers_wins_until_it_is_killed():
    exec(FIRST_PART)
    run = nbdist.last_run()
    source = f"""
import nbdist
nbdist.start_run, print("ready", flush=True), input()
try:
    nbdist.start_run(resume={run.id!r})
    print("won", flush=True)
except nbdist.NbdistError as error:
    print(error, flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    processes = [subprocess.Popen([sys.executable, "-c", source], **pipes) for _ in range(3)]
    try:
        for process in processes:
            process.stdout.readline()
        for process in processes:
            process.stdin.write("\n")
        replies = [process.stdout.readline() for process in processes]
        assert replies.count("won\n") == 1
        assert sum(" by process " in reply for reply in replies) == 2
        wait_until(lambda: nbdist.runs()[0].status == "running")
        for action in run.delete, lambda: nbdist.start_run(resume=run):
            with pytest.raises(nbdist.NbdistError, match="by process"):
                action()
    finally:
        for process in processes:
            process.kill()
            process.communicate()
    exec(format_second_part(run.id))
    assert_both_parts(run, [0])


@pytest.mark.slow
def test_loaded_checkpoint_makes_steps_replaceable(two_rank_cluster):
    two_rank_cluster.execute("""
import nbdist
run = nbdist.start_run()
for step in range(4):
    nbdist.log(loss=1.0, step=step)
    if step == 1:
        nbdist.torch.save_checkpoint(step=2)
""")
    repeat = (
        "for step in range(nbdist.torch.load_checkpoint()['step'], {0}):\n"
        "    nbdist.log(loss={0}, step=step)\n"
        "nbdist.end_run()"
    )
    two_rank_cluster.execute(repeat.format(5))
    run = nbdist.last_run()
    assert list_points(run, "loss", 1) == list(enumerate([1, 1, 5, 5, 5]))
    two_rank_cluster.execute(f"nbdist.start_run(resume={run.id!r})\n" + repeat.format(6))
    assert list_points(load_stored_run(run.id), "loss", 1) == list(enumerate([1, 1, 6, 6, 6, 6]))
    run.delete()
    assert os.listdir(store.get_runs_directory()) == [".gitignore"]


@pytest.mark.slow
def test_automatic_restart_continues_resumed_run(private_cluster):
    private_cluster.execute(FIRST_PART)
    run = nbdist.last_run()
    kill_once = """
    import os
    if nbdist.rank() == 1 and not os.path.exists("killed"):
        open("killed", "w").close()
        nbdist.tracking.attempts.send_report()
        os.kill(os.getpid(), 9)
    nbdist.barrier()
"""
    private_cluster.options(max_restarts=1).execute(format_second_part(run.id) + kill_once)
    assert_both_parts(load_stored_run(run.id), [0, 1])


@pytest.mark.slow
def test_comet_experiment_continues_without_repeated_points():
    with nbdist.start_run(comet=True) as run:
        nbdist.log(loss=1.0)
    key = run.logger_keys[0]["comet"]
    with nbdist.start_run(resume=run.id):
        nbdist.log(loss=2.0)
    assert run.logger_keys == {0: {"comet": key}}
    wait_until(lambda: len(read_comet_archive(".", key)[0].get("loss/rank0", ())) > 1, timeout=60)
    assert read_comet_archive(".", key)[0]["loss/rank0"] == [(0, 1), (1, 2)]


def test_users_own_experiment_is_not_continued():
    with nbdist.start_run() as run:
        nbdist.register_logger_key("comet", "a" * 32)
    with nbdist.start_run(resume=run):
        assert not run.logger_options
    assert load_stored_run(run.id).logger_keys == {0: {"comet": "a" * 32}}
