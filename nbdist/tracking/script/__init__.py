"""Tracking in a script of several ranks, where no kernel collects the points.

The ranks send what they log to one of them, which merges and saves it. So a run has one file with
one writer, whatever the ranks' working directories and file systems.
"""

import os

from nbdist.collectives import world

from ..context import context, is_cluster_rank
from .mpi import MpiRelay
from .relay import Relay
from .torchrun import TorchrunRelay, get_torchrun_placement

__all__ = ["MpiRelay", "TorchrunRelay", "connect_ranks", "get_relay", "get_torchrun_placement"]

_relays: dict[int, Relay] = {}
"""By process id, since a fork must not use its parent's."""


def connect_ranks() -> None:
    """A collective, when a script under an MPI launcher joins its world."""
    _relays[os.getpid()] = MpiRelay(world.get_launch().create_network(requires_threads=False))


def get_relay() -> Relay | None:
    """Returns None in a kernel, on a cluster's rank and in a script of one process."""
    pid = os.getpid()
    if pid not in _relays and not (is_cluster_rank() or context.is_fork):
        if placement := get_torchrun_placement():
            _relays[pid] = TorchrunRelay(rank=placement[0])
        elif world.current_world and world.current_world.size > 1:
            _relays[pid] = MpiRelay(None)  # the launcher's process is a wrapper around this one
    return _relays.get(pid)
