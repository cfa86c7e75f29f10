"""Collective and point-to-point operations between ranks, on groups and their transports."""

from .arrays import allgather, alltoall, broadcast, buffer
from .control import barrier, join, new_group, rank_zero_first
from .objects import allgather_object, broadcast_object
from .point_to_point import recv, send
from .reductions import allreduce, allreduce_async, reduce_scatter
from .seeding import seed
from .world import local_rank, local_size, rank, size

__all__ = [
    "allgather",
    "allgather_object",
    "allreduce",
    "allreduce_async",
    "alltoall",
    "barrier",
    "broadcast",
    "broadcast_object",
    "buffer",
    "join",
    "local_rank",
    "local_size",
    "new_group",
    "rank",
    "rank_zero_first",
    "recv",
    "reduce_scatter",
    "seed",
    "send",
    "size",
]
