"""A script on two hosts ends with a reason, and leaves no process or MPI warning."""

import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import filter_alive, run_script, wait_until

pytestmark = pytest.mark.hosts
HOSTS = {"a": 1, "b": 1}


@pytest.mark.parametrize(
    ("statement", "reason"),
    [("sys.exit(0)", "rank 1 finished"), ("nbdist.send(1, to=0)", "the script is deadlocked")],
)
def test_stuck_job_ends_with_reason(statement, reason):
    source = f"""
        import os, sys, nbdist
        if os.environ["PMI_RANK"] == "1":
            {statement}
        nbdist.barrier()
    """
    result = run_script(source, 2, hosts=HOSTS)
    assert result.returncode not in (0, 124)
    assert reason in result.stderr


def test_exit_is_silent_with_messages_in_transit():
    source = """
        import nbdist
        from nbdist.collectives.world import get_world
        tracker = get_world().host.remote_tracker
        for index in range(2000):
            tracker.poll_status(1 - nbdist.rank(), str(index))
    """
    result = run_script(source, 2, hosts=HOSTS)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_killed_launcher_leaves_no_rank():
    Path("wait.py").write_text("import nbdist, time; nbdist.barrier(); print(); time.sleep(60)")
    launcher = [Path(sys.prefix, "bin/mpiexec"), "-host", "a,b", "-n", "2"]
    with subprocess.Popen(
        [*launcher, sys.executable, "-u", "wait.py"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
    ) as job:
        assert job.stdout.read(2) == b"\n\n"
        processes = [p for p in psutil.process_iter(["cmdline"]) if "wait.py" in p.info["cmdline"]]
        assert len(processes) == 3
        job.kill()
        wait_until(lambda: not filter_alive(processes))
