"""What is shown of a rank that is suspended, ignores an interrupt, or dies between cells."""

import os
import signal

import pytest
from support import wait_until

import nbdist

pytestmark = pytest.mark.slow


@pytest.mark.one_host
def test_suspended_rank_is_reported_as_suspended(private_cluster, capsys, monkeypatch):
    monkeypatch.setattr("nbdist.supervisor.watchdog._SLOW_NOTICE_SECONDS", 0)
    pid = private_cluster.run(os.getpid)[1]
    os.kill(pid, signal.SIGSTOP)
    try:
        with pytest.raises(nbdist.CellError, match=r"On rank 1:\n  \(suspended by a signal"):
            private_cluster.options(timeout=3).execute("nbdist.barrier()")
    finally:
        os.kill(pid, signal.SIGCONT)
    assert "suspended by a signal" in capsys.readouterr().err


def test_rank_that_handles_interrupt_is_shown_briefly(private_cluster):
    code = """
        import time
        def save_checkpoint(depth):
            save_checkpoint(depth - 1) if depth else time.sleep(99)
        try: time.sleep(99)
        finally: save_checkpoint(200)
    """
    with pytest.raises(nbdist.CellError, match=r"still running on ranks 0-1\.") as caught:
        private_cluster.options(timeout=2).execute(code)
    assert "in save_checkpoint" in str(caught.value)
    assert str(caught.value).count("\n") < 15


def test_output_of_rank_that_dies_between_cells_is_shown_once(private_cluster, tmp_path, capsys):
    private_cluster.options(ranks=[1]).execute(f"""
        import os, threading, time
        def write_and_exit():
            while not os.path.exists({str(tmp_path / "exit")!r}): time.sleep(0.01)
            os.write(2, b"fatal error\\n"); os._exit(3)
        threading.Thread(target=write_and_exit).start()
    """)
    (tmp_path / "exit").touch()
    wait_until(lambda: "status 3" in private_cluster.status()[1].state)
    for expected_output in "[1] fatal error\n", "":
        with pytest.raises(nbdist.ClusterError, match="rank 1 exited with status 3"):
            private_cluster.execute("pass")
        assert capsys.readouterr().err == expected_output


def test_displays_between_cells_are_bounded(private_cluster, tmp_path, capsys):
    private_cluster.options(ranks=[0]).execute(f"""
        import os, threading, time
        def display_repeatedly():
            while not os.path.exists({str(tmp_path / "start")!r}): time.sleep(0.01)
            for _ in range(30): display("x" * 100_000)
        threading.Thread(target=display_repeatedly).start()
    """)
    (tmp_path / "start").touch()
    tracker = private_cluster._service.supervisor._router._output_tracker
    wait_until(lambda: tracker.idle_character_count > 1_000_000)
    private_cluster.options(ranks=[1]).execute("pass")
    assert "output between cells was dropped" in capsys.readouterr().err
