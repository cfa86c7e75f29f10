"""A detached cluster whose clients die, stall, leave and take over from each other."""

import gc
import os
import signal
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import assert_healthy, get_failures, split_lines_by_rank, wait_until

import nbdist
from nbdist.engine import queries
from nbdist.service import connection
from nbdist.tracking import store
from nbdist.tracking.registry import registry

pytestmark = pytest.mark.one_host

NAME = "clients"
WAIT_FOR_FILE = "while not os.path.exists('continue'): time.sleep(0.01)\n"


@pytest.fixture(scope="module", autouse=True)
def _start_cluster():
    cluster = nbdist.Cluster(2, name=NAME, detached=True)
    cluster.execute("import os, time, nbdist")
    del cluster
    yield
    attach_client().stop()


def attach_client():
    return nbdist.attach_cluster(NAME)


def get_entry():
    [entry] = [entry for entry in nbdist.list_clusters() if entry.name == NAME]
    return entry


def wait_for_state(state, has_client=False):
    wait_until(lambda: (get_entry().state, get_entry().has_client) == (state, has_client), 60)


@contextmanager
def run_client(code, expected_output, **options):
    """Yields a script that has attached as `cluster` and printed that output. Then kills it."""
    program = f"import nbdist\ncluster = nbdist.attach_cluster({NAME!r})\n{textwrap.dedent(code)}"
    with subprocess.Popen(
        [sys.executable, "-u", "-c", program],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    ) as process:
        try:
            output = ""
            while not output.rstrip().endswith(expected_output):
                output += (line := process.stdout.readline())
                assert line, output
            yield process
        finally:
            process.kill()


def run_waiting_client(ending):
    """Its cell runs `ending` once the file "continue" exists."""
    cell = f"print('wait' + 'ing')\n{WAIT_FOR_FILE}{ending}"
    return run_client(f"cluster.execute({cell!r})", "waiting")


def test_failure_with_no_client_is_reported_once(capsys):
    with run_waiting_client("print('later'); x = 5; y = 1 / nbdist.rank()"):
        wait_for_state("busy", has_client=True)
    Path("continue").touch()
    wait_for_state("idle")
    cluster = attach_client()
    output = capsys.readouterr()
    assert split_lines_by_rank(output.out) == {rank: ["waiting", "later"] for rank in (0, 1)}
    assert "Failed on ranks 0-1" in output.out
    assert "rank 0 raised ZeroDivisionError" in output.err
    with pytest.raises(nbdist.CellError) as caught:
        cluster.wait()
    assert list(caught.value.failures) == [0]
    assert cluster.pull("x") == [5, 5]

    cluster._ranks.service.detach()
    assert_healthy(attach_client())
    assert capsys.readouterr() == (f"Attached to the cluster {NAME!r} of 2 ranks.\n", "")


def test_takeover_tells_the_first_client_and_moves_its_cell(capsys):
    with run_waiting_client("") as first_client:
        cluster = attach_client()
        assert f"(process {os.getpid()}) has taken over" in first_client.stdout.read()
    assert "Running on ranks 0-1" in capsys.readouterr().out
    assert [status.state for status in cluster.status()] == ["busy"] * 2
    assert "continue" in cluster.stacks()[1]
    with pytest.raises(nbdist.ClusterError, match="still running"):
        cluster.execute("1")
    cluster.interrupt()
    with pytest.raises(KeyboardInterrupt):
        cluster.wait()
    assert_healthy(cluster)


def test_every_kind_of_call_reaches_the_ranks(monkeypatch, capsys):
    cluster = attach_client()
    array = np.arange(1_000_000)
    cluster.push(array=array)
    assert (cluster.pull("array", rank=1) == array).all()
    assert cluster.run(lambda values: int(values.sum()), array) == [array.sum()] * 2
    assert cluster.query_idle_rank(queries.has_variable, "array")
    with pytest.raises(nbdist.CellError, match=r"timed out after 0\.1 s"):
        cluster.options(timeout=0.1).execute("while True: nbdist.barrier()")

    get_failures(cluster, "secret = 40; assert nbdist.rank() == 0")
    commands = iter(["p secret + 2", "q"])
    monkeypatch.setattr("builtins.input", lambda _prompt: next(commands))
    cluster.debug()
    assert "[1] 42" in capsys.readouterr().out
    assert set(cluster.activity()) == {0, 1}
    assert cluster.export_trace().exists()

    cluster.execute("nbdist.log(y=1)")
    assert len(nbdist.runs()) == 1
    monkeypatch.setenv("NBDIST_HOME", "another")
    assert not nbdist.runs()


@pytest.mark.slow
def test_ranks_follow_each_client_also_after_a_restart(tmp_path, monkeypatch):
    def read_state():
        return os.getcwd(), os.getenv("FIRST"), os.getenv("SECOND"), "/second" in sys.path

    (directory := tmp_path / "first").mkdir()
    code = "cluster.execute('x = os.getcwd(), os.getenv(\"FIRST\")'); print('done')"
    with run_client(code, "done", cwd=directory, env=os.environ | {"FIRST": "1"}):
        pass
    monkeypatch.setenv("SECOND", "2")
    monkeypatch.syspath_prepend("/second")
    cluster = attach_client()
    assert cluster.run(read_state) == [(str(tmp_path), None, "2", True)] * 2
    cluster.restart(keep=["x"])
    cluster.execute("import os, time, nbdist")
    assert cluster.pull("x") == [(str(directory), "1")] * 2
    assert cluster.run(read_state) == [read_state()] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cell", "expected_message"),
    [
        (
            "nbdist.barrier(group=[nbdist.new_group([0, 1]) for _ in 'ab'][nbdist.rank()])",
            "deadlock",
        ),
        ("while True: nbdist.barrier()", "timed out"),
        ("nbdist.barrier() if nbdist.rank() else os._exit(3)", "rank 0 exited with status 3"),
    ],
)
def test_faults_are_detected_with_no_client(cell, expected_message):
    cell = f"{WAIT_FOR_FILE}{cell}"
    timeout = 3 if "timed" in expected_message else None
    code = f"cluster.options(timeout={timeout}).execute_in_background({cell!r}); print('sent')"
    with run_client(code, "sent") as client:
        assert client.wait(60) == 0
    wait_until(lambda: not get_entry().has_client)
    Path("continue").touch()
    wait_for_state("idle")
    cluster = attach_client()
    with pytest.raises(nbdist.CellError, match=expected_message):
        cluster.wait()
    if "exited" in expected_message:
        cluster.restart()
        cluster.execute("import os, time, nbdist")
    assert_healthy(cluster)


@pytest.mark.slow
def test_suspended_client_blocks_neither_the_job_nor_a_takeover(capsys):
    ending = "for i in range(30_000): print(i, 'x' * 500)\nprint('last')"
    with run_waiting_client(ending) as client:
        wait_for_state("busy", has_client=True)
        client.send_signal(signal.SIGSTOP)
        Path("continue").touch()
        wait_for_state("idle", has_client=True)
        assert_healthy(attach_client())
        client.send_signal(signal.SIGCONT)
        assert "has taken over" in client.stdout.read()[-1000:]
    output = capsys.readouterr()
    lines = split_lines_by_rank(output.out)
    assert (lines[0][0], lines[1][0], "last" in lines[0] + lines[1]) == ("waiting", "waiting", True)
    assert len(output.out) < 5_000_000
    assert "were not retained" in output.err


@pytest.mark.slow
@pytest.mark.parametrize("is_killed", [True, False])
def test_client_that_stalls_within_a_push_leaves_the_ranks_usable(is_killed):
    code = """
        import numpy, socket, threading
        cluster.push(value=1)
        send_all = socket.socket.sendall
        def send_half(self, data):
            if threading.current_thread().name != "nbdist payload":
                return send_all(self, data)
            send_all(self, data[: len(data) // 2])
            print("stalled")
            threading.Event().wait()
        socket.socket.sendall = send_half
        cluster.push(value=numpy.zeros(5_000_000))
    """
    with run_client(code, "stalled") as client:
        if is_killed:
            client.kill()
        cluster = attach_client()
        assert cluster.pull("value") == [1, 1]
        cluster.push(value=2)
        assert cluster.pull("value") == [2, 2]


@pytest.mark.slow
def test_script_that_exits_at_once_interrupts_and_a_lost_prompt_ends():
    with run_client("cluster.execute('breakpoint(); 1')", "") as client:
        wait_until(lambda: client.stdout.read(1) == ">" and client.stdout.read(1) == " ")
    wait_for_state("idle")
    with pytest.raises(nbdist.CellError, match="its client has disconnected"):
        attach_client().wait()

    attach_client().execute_in_background(WAIT_FOR_FILE)
    wait_for_state("busy", has_client=True)
    with run_client("cluster.interrupt(); print('sent'); import os; os._exit(0)", "sent"):
        wait_for_state("idle")
    assert_healthy(attach_client())


@pytest.mark.slow
@pytest.mark.usefixtures("cluster_registry")
def test_client_reports_a_supervisor_that_hangs_or_dies(monkeypatch):
    cluster = nbdist.Cluster(1, name=NAME, detached=True)
    supervisor = psutil.Process(get_entry().pid)
    del cluster
    gc.collect()
    wait_for_state("idle")  # a collected client detaches

    cell = f"import os, time\nopen('started', 'w')\n{WAIT_FOR_FILE}"
    with monkeypatch.context() as patch:
        patch.setattr(connection, "_SILENCE_TIMEOUT_SECONDS", 4)
        cluster = attach_client()
        cluster.execute_in_background(cell)
        wait_until(Path("started").exists)
        supervisor.suspend()
        for call in cluster.wait, attach_client:
            with pytest.raises(nbdist.ClusterError, match=f"not responded.*nbdist stop {NAME}"):
                call()
    supervisor.resume()

    cluster = attach_client()
    supervisor.kill()
    for call in cluster.wait, cluster.status:
        with pytest.raises(nbdist.ClusterError, match="its supervisor process died"):
            call()
    cluster.stop()
    assert not cluster.running


def test_run_from_before_a_takeover_is_the_mirror_again():
    cluster = attach_client()
    run = nbdist.start_run("before", params={"lr": 1})
    params = run.params
    cluster.execute("nbdist.log(loss=1)")
    code = "nbdist.last_run().params['other'] = 2; cluster.execute('nbdist.log(loss=2)')"
    with run_client(f"{code}; print('logged'); input()", "logged"):
        params["disconnected"] = 3
        wait_until(lambda: run.id not in registry.runs)
    cluster = attach_client()
    run.name, params["attached"] = "after", 4
    cluster.execute("nbdist.log(loss=3)")
    nbdist.end_run()
    stored_run = store.load_run(store.get_run_path(run.id))
    assert stored_run.name == "after"
    assert stored_run.params == params == {"lr": 1, "other": 2, "disconnected": 3, "attached": 4}
    assert list(stored_run.series("loss")[1]) == list(run.series("loss")[1]) == [1, 2, 3]
