"""Jobs whose world is only their own ranks, on one host and across MPICH's cliques."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from own_world_support import check_placements, run_own_world
from support import create_layout_fixture

import nbdist

layout = create_layout_fixture()


def get_error(cluster, ranks, code, **options):
    with pytest.raises(nbdist.CellError) as caught:
        run_own_world(cluster, ranks, code, **options)
    return caught.value


def test_ranks_are_numbered_from_zero(three_rank_cluster):
    # Rank 1 still has the second world when rank 2 has replaced it.
    check_placements(three_rank_cluster, [0, 2], [1, 2], [2], [1, 2], [1, 2], [0, 1, 2], [0, 1])


def test_failure_releases_peers_and_spares_other_jobs(three_rank_cluster):
    cluster = three_rank_cluster
    read_count = "nbdist.collectives.world.get_world().host.failed_job_count"
    cluster.execute(f"import os, time; failed_count = {read_count}")
    with ThreadPoolExecutor() as pool:
        code = "while not os.path.exists('failed'): nbdist.barrier(); time.sleep(0.01)"
        other_job = pool.submit(run_own_world, cluster, [0], code)
        try:
            error = get_error(cluster, [1, 2], "1 / nbdist.rank(); nbdist.barrier()")
        finally:
            open("failed", "w").close()
        other_job.result()
    assert [(r, f.name) for r, f in error.failures.items()] == [
        (1, "ZeroDivisionError"),
        (2, "PeerError"),
    ]
    assert str(error).startswith("rank 0 raised ZeroDivisionError")
    assert "rank 0 raised an exception" in error.failures[2].message
    assert "of the cluster, as ranks 0" in str(error)
    run_own_world(cluster, [1, 2], "assert nbdist.allreduce(1) == 2")
    cluster.execute(f"assert {read_count} == failed_count")


def test_deadlock_and_timeout_end_the_job(three_rank_cluster):
    cluster = three_rank_cluster
    error = get_error(cluster, [1, 2], "nbdist.recv(0) if nbdist.rank() else nbdist.barrier()")
    assert "is deadlocked" in str(error)
    assert "waiting for rank 0" in str(error)
    assert "waiting for rank 2" not in str(error)
    cluster.execute("step = 0")
    code = "while True: nbdist.barrier(); step += 1"
    assert "timed out" in str(get_error(cluster, [1, 2], code, timeout_seconds=0.3))
    cluster.execute("steps = nbdist.allgather_object(step); assert steps[1] == steps[2]")


def test_groups_of_another_world_are_refused(three_rank_cluster):
    cluster = three_rank_cluster
    cluster.execute("outer = nbdist.new_group([1, 2]); from mpi4py import MPI")
    cluster.execute("comm = MPI.COMM_WORLD")
    for code in "nbdist.barrier(group=outer)", "nbdist.allreduce_async(1, group=outer).wait()":
        assert "created outside this trial or task" in str(get_error(cluster, [1, 2], code))
    error = get_error(cluster, [1, 2], "assert MPI.COMM_WORLD.size == 2; MPI.COMM_WORLD.Barrier()")
    assert "COMM_WORLD.Barrier is refused" in str(error)
    assert "A saved MPI.COMM_WORLD" in str(get_error(cluster, [1, 2], "comm.Barrier()"))
    run_own_world(cluster, [1], "assert MPI.COMM_WORLD.allreduce(1) == comm.allreduce(1) == 1")
    run_own_world(cluster, [0, 1, 2], "inner = nbdist.new_group(range(3))")
    with pytest.raises(nbdist.CellError, match="in a trial or task that has ended"):
        cluster.execute("nbdist.barrier(group=inner)")
    cluster.execute("assert MPI.COMM_WORLD.allreduce(1) == 3; del comm, inner, outer")


def test_subprocesses_inherit_the_placement(three_rank_cluster):
    code = """
import concurrent.futures, multiprocessing
with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
    assert (pool.submit(nbdist.rank).result(), pool.submit(nbdist.size).result()) == (0, 1)
"""
    run_own_world(three_rank_cluster, [2], code)


def test_replaced_worlds_are_released(three_rank_cluster):
    cluster = three_rank_cluster
    measure = "(psutil.Process().num_fds(), open('/proc/self/maps').read().count('memfd'))"
    code = "nbdist.send(1, 1) if nbdist.rank() == 0 else nbdist.recv(0)"
    cluster.execute("import gc, psutil; gc.collect(); gc.disable()")
    try:
        for round_index in range(6):
            for ranks in [0, 1], [1, 2], [0, 2]:
                run_own_world(cluster, ranks, code)
            if round_index == 0:
                cluster.execute(f"initial_usage = {measure}")
        cluster.execute(f"assert {measure} <= initial_usage, ({measure}, initial_usage)")
    finally:
        cluster.execute("gc.enable()")


@pytest.mark.slow
def test_death_releases_peers_and_spares_later_jobs(start_cluster, layout):
    with start_cluster(layout(3)) as cluster:
        code = "import os\nif nbdist.rank(): os._exit(1)\nnbdist.barrier()"
        error = get_error(cluster, [0, 1], code)
        assert "rank 1 died" in error.failures[0].message
        run_own_world(cluster, [0, 2], "assert nbdist.allreduce(1) == 2")


@pytest.mark.slow
def test_horovod_follows_the_world(three_rank_cluster):
    cluster = three_rank_cluster
    cluster.execute("import torch, nbdist.horovod as hvd; hvd.init()")
    cluster.execute("pair = hvd.add_process_set([0, 1])")
    code = "assert hvd.allreduce(torch.ones(1), op=hvd.Sum, name='x') == hvd.size() == {}\n"
    try:
        run_own_world(cluster, [1, 2], code.format(2) + "hvd.init(); hvd.add_process_set([1])")
        assert "has not been added" in str(get_error(cluster, [2], "hvd.barrier(pair)"))
        cluster.execute(code.format(3) + "if pair.included(): hvd.barrier(pair)")
    finally:
        cluster.execute("hvd.shutdown()")
