"""Makes some ranks of a cluster the world of one job, numbered from 0.

That world has a `Host` of its own, which is set up through the cluster's pair groups. Unlike MPI's
creation of a communicator, their calls raise if a peer has died or failed.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from nbdist.compat.mpi4py import restrict_comm_world
from nbdist.core import RankState
from nbdist.system.environment import build_torchrun_variables, override_variables
from nbdist.system.exit_status import PARENT_RANK_VARIABLE
from nbdist.system.network import find_free_port

from . import world as world_module
from .group import Group, get_pair_group
from .host import Host
from .transports.mpi.network import Network
from .world_scopes import enter_world_scopes

_CALL_NAME = "the start of a trial or task"

_cached_world: Group | None = None
"""Of this rank's latest job with its own world."""


class _PartitionLaunch:
    """The ranks `ranks` of `parent`, as a `HostLaunch`."""

    def __init__(self, parent: Host, ranks: Sequence[int]) -> None:
        self._parent, self._ranks = parent, ranks
        self.rank, self.size = ranks.index(parent.rank), len(ranks)
        self.host_leader = ranks.index(parent.filter_local_ranks(ranks)[0])

    def create_network(self) -> Network | None:
        tracker = self._parent.remote_tracker
        return tracker.network if tracker else None

    def allgather(self, value: Any) -> list[Any]:
        """The first rank gathers the values, and then sends them to each peer."""
        peers = self._ranks[:1] if self.rank else self._ranks[1:]
        pairs = [get_pair_group(self._parent, peer) for peer in peers]
        values = [value, *(pair.exchange_objects(value, _CALL_NAME)[1] for pair in pairs)]
        for pair in pairs:
            values = pair.exchange_objects(values, _CALL_NAME)[0]
        return values


@contextmanager
def enter_own_world(ranks: Sequence[int]) -> Iterator[None]:
    """A collective of the cluster's `ranks`, which have begun a job. They are the block's world.

    The job ends in the cluster's world, so that a call on any of its groups raises.
    """
    cluster_world = world_module.get_world()
    parent = cluster_world.host
    try:
        world, address = _agree_on_world(parent, ranks)
        parent.state_table.end_job(RankState.FINISHED)
        parent.is_current, world.host.is_current = False, True
        world_module.current_world = world
        with (
            override_variables(_build_variables(world, address)),
            restrict_comm_world(world.rank, world.size),
            enter_world_scopes(),
        ):
            yield
    finally:
        world_module.current_world, parent.is_current = cluster_world, True
        if _cached_world:
            _cached_world.host.is_current = False
            _cached_world.host.state_table.end_job(RankState.FAILED)  # unless it has ended


def _agree_on_world(parent: Host, ranks: Sequence[int]) -> tuple[Group, tuple[str, int]]:
    """Returns the cached world if all ranks have it, or a new one, and a rendezvous address.

    Each rank begins the job in that world before the last allgather. So whichever world a peer
    waits in, it sees this rank's failure.
    """
    global _cached_world
    launch = _PartitionLaunch(parent, ranks)
    while True:
        world_id = None
        if (world := _cached_world) and world.host.launch_ranks == tuple(ranks):
            world.host.begin_job(parent.state_table.job_id, [])
            world.host.failed_job_count, world_id = parent.failed_job_count, world.host.launch_id
        address = (parent.address, find_free_port()) if launch.rank == 0 else None
        world_ids, addresses = zip(*launch.allgather((world_id, address)), strict=True)
        if world and world_id and len(set(world_ids)) == 1:
            return world, addresses[0]
        _cached_world = None
        if world:
            world.host.release_resources()
        host = Host(launch, parent, ranks)
        _cached_world = Group(host, range(host.size), host.create_world_transport())


def _build_variables(world: Group, address: tuple[str, int]) -> dict[str, str]:
    return {
        **build_torchrun_variables(world.rank, world.host.ranks_by_host),
        "MASTER_ADDR": address[0],
        "MASTER_PORT": str(address[1]),
        PARENT_RANK_VARIABLE: world_module.format_placement(world),
    }
