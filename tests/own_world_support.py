"""Runs cells as jobs that have their own world."""

from nbdist.cluster.submission import create_foreground_context
from nbdist.engine.tasks import execute_cell
from nbdist.protocol.service import JobSpec

PLACEMENT_CELL = """
import os, numpy as np
rank, size = nbdist.rank(), nbdist.size()
assert nbdist.allgather_object((rank, cluster_rank)) == list(enumerate({ranks}))
assert (os.environ["RANK"], os.environ["WORLD_SIZE"]) == (str(rank), str(size))
local_ranks = [r for r, h in enumerate(nbdist.allgather_object(host_index)) if h == host_index]
assert (nbdist.local_rank(), nbdist.local_size()) == (local_ranks.index(rank), len(local_ranks))
assert os.environ["LOCAL_RANK"] == str(nbdist.local_rank())
assert len(set(nbdist.allgather_object(os.environ["MASTER_PORT"]))) == 1
assert os.environ["MASTER_PORT"] != cluster_port
assert (nbdist.allreduce_async(np.ones(100_000)).wait() == size).all()
assert nbdist.broadcast_object(cluster_rank, root=size - 1) == {ranks}[-1]
assert nbdist.allreduce(1, group=nbdist.new_group([rank])) == 1
if size > 1:
    nbdist.send(7, to=1) if rank == 0 else rank > 1 or nbdist.recv(source=0)
counts = [nbdist.allreduce(1) for _ in range(rank + 1)]
assert nbdist.join() == size - 1 and counts == list(range(size, size - rank - 1, -1))
"""


def submit_own_world(cluster, ranks, code, **options):
    """Returns the job's interrupt guard, and the function that runs it."""
    options = {"get_source": lambda: code, "has_own_world": True, "plot": False, **options}
    context = create_foreground_context(False, ranks)
    spec = JobSpec(execute_cell, (code, None), ranks, **options)
    return context.interrupts, cluster._service.submit_job(spec, context)


def run_own_world(cluster, ranks, code, **options):
    submit_own_world(cluster, ranks, code, **options)[1]()


def check_placements(cluster, *partitions):
    """Checks the numbering and each kind of call in each of `partitions`, then in the cluster."""
    cluster.execute(
        "import os; cluster_rank, cluster_port = nbdist.rank(), os.environ['MASTER_PORT']\n"
        "host_index, cluster_variables = os.environ['GROUP_RANK'], dict(os.environ)"
    )
    for ranks in partitions:
        run_own_world(cluster, ranks, PLACEMENT_CELL.format(ranks=ranks))
    cluster.execute(
        "assert nbdist.allgather_object(cluster_rank) == list(range(nbdist.size()))\n"
        "assert all(os.environ[name] == cluster_variables[name] for name in cluster_variables\n"
        "           if 'RANK' in name or 'MASTER' in name or 'WORLD' in name)"
    )
