"""`max_restarts`: a job whose rank dies runs again on new ranks, and ends as an unbroken one."""

import os
import random
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import assert_healthy, filter_alive, wait_until

import nbdist
from nbdist.tracking.store import get_run_path, load_run

SETUP_CELL = """
import os, pathlib, pickle, random, signal, threading, time, xml.dom.minidom
import numpy as np
from nbdist.tracking.attempts import capture_log_position, resume_log_position

def kill_once(marker, rank=1):
    if nbdist.rank() == rank and not os.path.exists(marker):
        pathlib.Path(marker).touch()
        os.kill(os.getpid(), signal.SIGKILL)

def log_steps(markers):
    "Logs 10 steps, with a checkpoint after every fourth. The value is the rank's pid."
    path, first_step = pathlib.Path(f"{markers}{nbdist.rank()}.pickle"), 0
    nbdist.log(before_load=os.getpid())
    if path.exists():
        first_step, position = pickle.loads(path.read_bytes())
        resume_log_position(position)
    for step in range(first_step, 10):
        nbdist.log(automatic=step, pid=os.getpid())
        nbdist.log(periodic=step, step=step % 3)
        position = capture_log_position()  # which sends the points that will be repeated
        if step % 4 == 3:
            path.write_bytes(pickle.dumps((step + 1, position)))
        nbdist.barrier()
        if str(step) in markers:
            kill_once(f"{markers}-{step}")
        nbdist.barrier()
"""


@pytest.fixture
def cluster(module_cluster):
    module_cluster.execute(SETUP_CELL)
    return module_cluster


def create_notebook_function(source):
    """Only a function of `__main__` reads the rank's variables."""
    return eval(source, vars(sys.modules["__main__"]))


def list_descendants():
    return set(filter_alive(psutil.Process().children(recursive=True)))


def test_each_rank_gets_its_own_inputs_back(cluster, capsys):
    cluster.execute(
        "rank, lock, unused = nbdist.rank(), threading.Lock(), 1\n"
        "data, items = np.full(100_000, rank), []\n"
        "alias, first_pid = items, os.getpid()\n"
        "class Model:\n"
        "    def predict(self): return int(data.sum())\n"
        "random.seed(rank); np.random.seed(rank); os.environ['OWN'] = str(rank)"
    )
    process_count = len(list_descendants())
    cluster.options(max_restarts=1).execute(
        "lock = threading.Lock(); items.append(1); print('partial', end='', flush=True)\n"
        "result = Model().predict(), alias, random.random(), np.random.rand(), os.environ['OWN']\n"
        "nbdist.barrier(); kill_once('killed')\n"
        "if nbdist.rank() == 0 and os.getpid() == first_pid:\n"
        "    signal.signal(signal.SIGINT, signal.SIG_IGN)\n"
        "    time.sleep(600)\n"
        "xml.dom.minidom.Node; lock.acquire();"
    )
    assert cluster.pull("result") == [
        (100_000 * r, [1], random.Random(r).random(), np.random.RandomState(r).rand(), str(r))
        for r in range(2)
    ]
    output = capsys.readouterr()
    assert "Restart 1 of 1: rank 1 was killed by signal 9" in output.err
    lost_names = output.err.partition("does not read them: ")[2].partition(".")[0].split(", ")
    assert {"unused", "rank"} <= set(lost_names)
    assert not {"data", "np", "time", "Model", "capture_log_position"} & set(lost_names)
    assert "partialpartial" not in output.out
    assert len(list_descendants()) == process_count


def test_unsaved_variable_and_exception_are_errors(cluster):
    view, pids = cluster.options(max_restarts=2), cluster.run(os.getpid)
    cluster.execute("lock = threading.Lock()\ndef train(): return lock")
    with pytest.raises(nbdist.ClusterError, match=r"has not run.*lock cannot be pickled"):
        view.execute("open('ran', 'w'); train()")
    with pytest.raises(nbdist.ClusterError, match="lock cannot be pickled"):
        view.run(create_notebook_function("lambda: train()"))
    assert not Path("ran").exists()
    with pytest.raises(nbdist.CellError, match="ZeroDivisionError"):
        view.execute("nbdist.log(x=1); 1 / nbdist.rank(); nbdist.barrier()")
    assert nbdist.last_run().status == "failed"
    with pytest.raises(nbdist.CellError, match=r"timed out after 0\.1 s"):
        view.options(timeout=0.1).execute("while True: nbdist.barrier()")
    with pytest.raises(ValueError, match="max_restarts must be 0 or more"):
        cluster.options(max_restarts=-1)
    assert cluster.run(os.getpid) == pids


@pytest.mark.parametrize(
    "origin",
    [
        "cell",
        pytest.param("kernel", marks=pytest.mark.slow),
        pytest.param("start_run", marks=pytest.mark.slow),
    ],
)
def test_repeated_steps_replace_their_points(cluster, origin):
    markers, code = ("19" if origin == "cell" else "6"), "log_steps(markers)"
    cluster.push(markers=markers)
    earlier_steps = []
    if origin == "kernel":
        nbdist.start_run("open")
        cluster.execute("nbdist.log(periodic=-1, step=0); run = nbdist.last_run()")
        earlier_steps, code = [0], f"{code}; run.params['is_done'] = True"
    elif origin == "start_run":
        code = f"nbdist.start_run()\ntry: {code}\nfinally: nbdist.end_run()"
    cluster.options(max_restarts=2).execute_in_background(code)
    cluster.wait()
    if origin == "kernel":
        cluster.execute("nbdist.log(periodic=-2, step=0)")
        nbdist.end_run()
    [run] = nbdist.runs()
    for copy, rank in zip([run, load_run(get_run_path(run.id))], [0, 1], strict=True):
        assert copy.status == "finished"
        assert copy.params == ({"is_done": True} if origin == "kernel" else {})
        assert np.array_equal(copy.series("automatic", rank), [range(10), range(10)])
        steps = earlier_steps + [step % 3 for step in range(10)] + earlier_steps
        assert copy.series("periodic", rank)[0].tolist() == steps
        last_pid = cluster.run(os.getpid)[rank]
        assert np.array_equal(copy.series("before_load", rank), [[0], [last_pid]])
        resumed_step = 8 if origin == "cell" else 4
        is_last_attempt = (copy.series("pid", rank)[1] == last_pid).tolist()
        assert is_last_attempt == [step >= resumed_step for step in range(10)]


@pytest.mark.slow
def test_function_restarts_until_the_limit(cluster):
    add_offset = create_notebook_function("lambda x: kill_once('killed') or x.sum() + offset")
    cluster.execute("offset = nbdist.rank()")
    view = cluster.options(max_restarts=1)
    assert view.run(add_offset, np.ones(100_000)) == [100_000, 100_001]
    with pytest.raises(nbdist.CellError, match="rank 1 exited with status 3"):
        view.execute("if nbdist.rank(): open('attempts', 'a', 1).write('x\\n'); os._exit(3)")
    assert Path("attempts").read_text() == "x\nx\n"
    cluster.restart()


@pytest.mark.slow
def test_standby_takes_over_with_the_imports(cluster):
    """`wave` is a library that only the job imports."""
    original_processes = list_descendants()
    cluster.options(max_restarts=1).execute_in_background(
        "import sys; was_imported = 'wave' in sys.modules; import wave\n"
        "while not os.path.exists('go'): time.sleep(0.01)\n"
        "kill_once('killed'); nbdist.barrier()"
    )
    process_count = 2 + 2 * cluster.size  # the launcher, the controller, and ranks with monitors
    wait_until(lambda: len(list_descendants() - original_processes) >= process_count, timeout=60)
    standby_pids = {process.pid for process in list_descendants() - original_processes}
    Path("go").touch()
    cluster.wait()
    assert set(cluster.run(os.getpid)) <= standby_pids
    assert cluster.pull("was_imported") == [True, True]
    assert len(list_descendants()) == len(original_processes)


@pytest.mark.slow
def test_interrupt_during_a_restart_leaves_the_survivor(cluster):
    original_processes = list_descendants()

    def interrupt_start():
        wait_until(lambda: list_descendants() - original_processes)
        os.kill(os.getpid(), signal.SIGINT)

    (thread := threading.Thread(target=interrupt_start)).start()
    with pytest.raises(KeyboardInterrupt):
        cluster.options(max_restarts=3).execute(
            "x = 7; nbdist.log(x=x); capture_log_position(); nbdist.barrier()\n"
            "kill_once('killed'); time.sleep(600)"
        )
    thread.join()
    assert list_descendants() < original_processes
    assert nbdist.last_run().status == "interrupted"
    assert cluster.pull("x", rank=0) == 7
    cluster.restart()
    assert_healthy(cluster)


@pytest.mark.slow
def test_job_on_one_rank_restarts_and_then_fails(cluster, capsys):
    with pytest.raises(nbdist.CellError, match="rank 1 raised ZeroDivisionError"):
        cluster.options(ranks=[1], max_restarts=2).execute("kill_once('killed'); 1 / 0")
    assert "All variables of rank 0, outside the job, are lost" in capsys.readouterr().err
    with pytest.raises(nbdist.CellError, match="ZeroDivisionError"):
        cluster.options(max_restarts=1).execute(
            "nbdist.start_run('failing')\ntry: 1 / 0\nfinally: nbdist.end_run()"
        )
    assert [(run.name, run.status) for run in nbdist.runs()] == [("failing", "failed")]


@pytest.mark.slow
def test_lost_launcher_causes_a_restart(cluster, capsys):
    pid = cluster.status()[0].pid
    launcher = next(p for p in psutil.Process(pid).parents() if p.ppid() == os.getpid())
    cluster.options(max_restarts=1).execute_in_background(
        "if nbdist.broadcast_object(not os.path.exists('started')):\n"
        "    pathlib.Path('started').touch(); time.sleep(600)"
    )
    wait_until(Path("started").exists)
    launcher.kill()
    cluster.wait()
    assert "Restart 1 of 1" in "".join(capsys.readouterr())
    assert_healthy(cluster)
