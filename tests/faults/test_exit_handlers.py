"""The ranks' exit handlers finish when a cluster stops, or the user is told."""

from pathlib import Path

import pytest
from support import filter_alive, wait_until

from nbdist.supervisor import shutdown

BLOCKING_HANDLER = """
import atexit, os, time
@atexit.register
def write_result(rank=nbdist.rank()):
    with open(f"result-{rank}", "w") as file:
        while not os.path.exists("released"):
            time.sleep(0.01)
        file.write("complete")
"""


def read_results():
    return [path.read_text() for path in Path().glob("result-*")]


@pytest.mark.parametrize("method", ["stop", pytest.param("restart", marks=pytest.mark.slow)])
def test_handlers_outlast_timeout_for_busy_ranks(private_cluster, monkeypatch, method):
    notices = []

    def release_handlers(text):
        notices.append(text)
        Path("released").touch()

    monkeypatch.setattr(shutdown, "_BUSY_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(shutdown, "_print_notice", release_handlers)
    private_cluster.execute(BLOCKING_HANDLER)
    getattr(private_cluster, method)()
    assert read_results() == ["complete"] * 2
    [notice] = notices
    assert "exit handlers and threads of ranks 0-1" in notice


def test_handlers_that_do_not_finish_are_reported(start_cluster, monkeypatch, capsys):
    monkeypatch.setattr(shutdown, "EXIT_HANDLER_TIMEOUT_SECONDS", 4)
    with start_cluster(3) as cluster:
        cluster.execute(
            "import atexit, os, time\n"
            "atexit.register(*[(time.sleep, 100), (os._exit, 5), (divmod, 1, 0)][nbdist.rank()])"
        )
    output = capsys.readouterr().err
    assert "rank 0 was killed after 4 s, so exit handlers did not finish" in output
    assert "rank 1 exited with status 5" in output
    assert "rank 2 raised in an exit handler" in output
    assert "ZeroDivisionError" in output


@pytest.mark.slow
def test_interrupt_ends_wait_for_handlers(private_kernel):
    private_kernel.run_checked("%distributed start -n 2")
    private_kernel.run_checked(f"%%distributed\n{BLOCKING_HANDLER}")
    reply = private_kernel.interrupt_on_output("Waiting up to", "%distributed stop")
    assert "ranks 0-1 were killed on an interrupt" in reply.text


@pytest.mark.slow
def test_handlers_outlive_kernel_that_jupyter_kills_during_shutdown(private_kernel):
    private_kernel.run_checked("%distributed start -n 2")
    private_kernel.run_checked(f"%%distributed\n{BLOCKING_HANDLER}")
    processes = private_kernel.process.children(recursive=True)
    private_kernel.manager.shutdown_kernel()
    Path("released").touch()
    wait_until(lambda: not filter_alive(processes))
    assert read_results() == ["complete"] * 2
