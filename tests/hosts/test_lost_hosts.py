"""Recovery from the loss of a remote rank, a host or the kernel."""

import os
import signal
import time
from contextlib import suppress

import pytest
from support import Kernel, assert_healthy, get_failures, wait_until
from testbed import assert_no_leaks, inject_host_fault, run_on_host

import nbdist

pytestmark = pytest.mark.hosts
ALLREDUCE_LOOP = "import numpy as np\nkept = 7\nwhile True: nbdist.allreduce(np.ones({}))"


@pytest.mark.parametrize("dying_rank", [1, 2])
def test_rank_death_is_reported_on_every_host(dying_rank):
    with assert_no_leaks(), nbdist.Cluster(hosts="a:2,b:2") as cluster:
        set_alarm = f"import signal\nif nbdist.rank() == {dying_rank}: signal.alarm(1)\n"
        failures = get_failures(cluster, set_alarm + ALLREDUCE_LOOP.format(2_000_000))
        assert f"signal {signal.SIGALRM}" in failures.pop(dying_rank).message
        assert [f"rank {dying_rank} died" in f.message for f in failures.values()] == [True] * 3, (
            failures
        )
        cluster.restart(keep=["kept"])
        assert cluster.pull("kept") == [7] * 4


@pytest.mark.parametrize(("fault", "element_count"), [("crash", 1), ("disconnect", 2_000_000)])
def test_lost_host_is_reported_and_survivors_keep_variables(fault, element_count):
    with assert_no_leaks(30), nbdist.Cluster(hosts="a:2,b:2") as cluster:
        cluster.execute_in_background(ALLREDUCE_LOOP.format(element_count))
        wait_until(lambda: len(cluster.activity()) == 4)
        with inject_host_fault(fault, "b"):
            with pytest.raises(nbdist.CellError, match="2-3 were lost with host b") as caught:
                cluster.wait()
            for survivor in 0, 1:
                assert "ranks 2-3 died" in caught.value.failures[survivor].message
            assert cluster.pull("kept", rank=1) == 7
            with pytest.raises(nbdist.ClusterError, match="host b cannot be reached"):
                cluster.restart(keep=["kept"])
            cluster.restart(keep=["kept"], hosts="a,c")
            assert cluster.pull("kept") == [7, 7]
        cluster.restart(hosts="a,b")
        assert_healthy(cluster)


@pytest.mark.parametrize(
    "remaining_code", ["time.sleep(60 * nbdist.rank())", "while True: nbdist.barrier()"]
)
def test_graceful_host_shutdown_is_detected(remaining_code):
    with assert_no_leaks(), nbdist.Cluster(hosts="a,b") as cluster:
        terminate_monitor = (
            "import os, time; kept = 7; nbdist.rank() and os.kill(os.getppid(), 15)\n"
        )
        failures = get_failures(cluster, terminate_monitor + remaining_code)
        assert "was killed by signal" in failures[1].message
        assert cluster.pull("kept", rank=0) == 7


def test_short_network_outage_is_tolerated():
    with nbdist.Cluster(hosts="a,b") as cluster:
        cluster.execute_in_background(
            "from time import time\nend = time() + 4\nwhile nbdist.broadcast(time() < end): 0"
        )
        wait_until(cluster.activity)
        with inject_host_fault("disconnect", "b"):
            time.sleep(7)
        cluster.wait()


@pytest.mark.parametrize("kill_descendants", [False, True])
def test_ranks_exit_when_kernel_is_killed(tmp_path, kill_descendants):
    with assert_no_leaks(30), Kernel(tmp_path) as kernel:
        kernel.run_checked("%distributed start --hosts a:2, b:1")
        kernel.run_checked("%%distributed --background\nimport os; os.system('sleep 98765')")
        descendants = kernel.process.children(recursive=True) if kill_descendants else []
        for process in [kernel.process, *descendants]:
            with suppress(ProcessLookupError):  # it exited with its parent
                os.kill(process.pid, signal.SIGKILL)
    assert "98765" not in run_on_host("b", "ps", "-ef")
