"""The status of each rank, collected without sending it a message."""

from collections.abc import Container
from typing import NamedTuple

from nbdist.system.gpus import GpuUsage

from .connection import ClusterConnection


class RankStatus(NamedTuple):
    """One entry of `Cluster.status()`."""

    rank: int
    pid: int
    memory: int
    """Resident bytes."""
    state: str
    """`idle`, `busy`, or how the process ended."""
    gpu: GpuUsage | None
    host: str
    device: str
    threads: str
    mpi: str
    transport: str


def collect_rank_statuses(
    connection: ClusterConnection, busy_ranks: Container[int]
) -> list[RankStatus]:
    exit_descriptions = connection.processes.describe_rank_exits()
    statuses = []
    for rank, info in sorted(connection.rank_infos.items()):
        memory, gpu_usage, _ = connection.processes.get_resource_usage(rank, info)
        state = "gone" if not memory else "busy" if rank in busy_ranks else "idle"
        fields = info._asdict()
        del fields["boot_time"]
        fields.update(gpu=gpu_usage, state=exit_descriptions.get(rank, state))
        statuses.append(RankStatus(rank=rank, memory=memory, **fields))
    return statuses
