"""Large payloads, and the lifetime of shared_paths memory and of inspected frames."""

import gc
import os
import subprocess
import time
import weakref

import numpy as np
import psutil
import pytest
from support import filter_alive, run_script, wait_until

import nbdist

SMALL_SHM_COMMAND = [
    *["unshare", "--map-root-user", "--mount", "sh", "-c"],
    *['mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "sh"],
]


@pytest.mark.slow
@pytest.mark.skipif(psutil.virtual_memory().available < 12 * 2**30, reason="needs 12 GiB")
@pytest.mark.timeout(240)
def test_payloads_over_2_gib(stop_shared_clusters, private_cluster, pytestconfig):
    length, is_spread = 2**31 + 12_345, bool(pytestconfig.getoption("--spread"))

    def run_on_rank():
        x = np.full(length, nbdist.rank() + 1, np.uint8)
        x[-1] += 10

        def summarize_array(array):
            return len(array), array[:-1].min(), array[:-1].max(), array[-1]

        summaries = [summarize_array(nbdist.allreduce(x, inplace=True))]
        summaries.append(summarize_array(nbdist.broadcast(x, 1)))
        if is_spread:  # the other calls' copies would exceed one machine's memory
            return summaries
        summaries.append(summarize_array(nbdist.reduce_scatter(x)))
        summaries.append(summarize_array(nbdist.allgather(x if nbdist.rank() else x[:1])))
        received = nbdist.alltoall(x, [0, length]) if nbdist.rank() else nbdist.alltoall(x[:0])
        summaries.append(len(received) and summarize_array(received))
        return summaries

    expected = [
        (length, 3, 3, 23),
        (length, 3, 3, 23),
        (length // 2, 6, 6, 46),
        (length + 1, 3, 3, 23),
        (length, 3, 3, 23),
    ]
    assert private_cluster.run(run_on_rank)[1] == expected[: 2 if is_spread else None]


@pytest.mark.slow
def test_small_dev_shm_does_not_limit_payloads():
    if subprocess.run([*SMALL_SHM_COMMAND, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    source = """
        import shutil, numpy as np, nbdist
        assert shutil.disk_usage("/dev/shm").total == 64 << 20
        for x in np.empty(25_000_000), nbdist.buffer(25_000_000, "f8"):
            x[:] = 1
            print(nbdist.allreduce(x, inplace=True).min())
    """
    result = run_script(source, 2, under=SMALL_SHM_COMMAND)
    assert result.stdout.count("2.0") == 4, result.stderr


def test_buffers_and_groups_are_freed_with_last_reference(two_rank_cluster):
    def run_on_rank():
        def count_memory_files():  # not all descriptors: MPI opens and closes sockets at any time
            return sum("memfd" in os.path.realpath(fd) for fd in os.scandir("/proc/self/fd"))

        def count_resources():
            gc.collect()
            with open("/proc/self/maps") as maps:
                mapping_count = maps.read().count("memfd:nbdist")
            return mapping_count, len(psutil.Process().open_files()), count_memory_files()

        nbdist.new_group([0, 1])  # creates the pair group, which is never freed
        # A snapshot briefly references every group, so the counts may take that long to settle.
        baseline = min(time.sleep(0.05) or count_resources() for _ in range(3))
        view = nbdist.buffer(10, "f4")[5:]
        group = nbdist.new_group([0, 1])
        assert count_resources() == (baseline[0] + 2, *baseline[1:])
        del view, group
        return wait_until(lambda: count_resources() == baseline)

    assert two_rank_cluster.run(run_on_rank) == [True, True]


@pytest.mark.slow
@pytest.mark.one_host
def test_killed_ranks_leak_no_shared_memory(private_cluster):
    private_cluster.execute("kept = nbdist.buffer(10**6, 'f4'), nbdist.new_group([0, 1])")
    ranks = [psutil.Process(status.pid) for status in private_cluster.status()]
    with open(f"/proc/{ranks[0].pid}/maps") as maps:
        shared_paths = [line.split(maxsplit=5)[5].strip() for line in maps if " rw-s " in line]
    rank_monitors = [rank.parent() for rank in ranks]
    for rank in ranks:
        rank.kill()
    wait_until(lambda: not filter_alive(ranks))
    assert sum("memfd:nbdist" in path for path in shared_paths) >= 4
    assert [path for path in shared_paths if os.path.exists(path)] == []
    for rank_monitor in rank_monitors:
        assert not any("memfd:nbdist" in region.path for region in rank_monitor.memory_maps())


def test_snapshot_keeps_no_frames_alive(two_rank_cluster):
    def run_on_rank():
        def create_local_array():
            x = np.ones(1)
            time.sleep(1)  # long enough for the kernel to request a snapshot
            return weakref.ref(x)

        gc.disable()
        try:
            reference = create_local_array()
            return wait_until(lambda: reference() is None, timeout=5)
        finally:
            gc.enable()

    assert two_rank_cluster.run(run_on_rank) == [True, True]
