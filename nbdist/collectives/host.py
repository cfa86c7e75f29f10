"""This process's view of the hosts: which ranks run where, their states, and their transports."""

import functools
import os
import socket
import time
import uuid
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, cast

from nbdist.core import RankState, RankStateTable
from nbdist.errors import NbdistError
from nbdist.system.cpus import count_usable_cpus, get_allowed_cpus
from nbdist.system.environment import get_host_address, set_network_interface
from nbdist.system.network import find_external_address, get_interface_by_address

from .segments import open_shared_file
from .transports.base import GroupLayout, GroupTransport
from .transports.mpi.network import Network
from .transports.mpi.remote_ranks import RemoteRankTracker
from .transports.mpi.transport import MpiTransport
from .transports.shared_memory import HostFileLayout, get_channel_bytes, open_channel


class HostLaunch(Protocol):
    """How the processes of a `Host` communicate before they share memory."""

    rank: int
    size: int
    host_leader: int

    def allgather(self, value: Any) -> list[Any]: ...

    def create_network(self) -> Network | None: ...


class Host:
    """Owns this host's shared file, and creates the transports of groups.

    Constructing it is a collective of all processes of the launch. `rank` and `size` refer to the
    launch; what users see comes from the world group.

    For a job's own world, `parent` is the cluster's host, and `launch_ranks` are the job's ranks
    in the cluster.
    """

    def __init__(
        self, launch: HostLaunch, parent: Host | None = None, launch_ranks: Sequence[int] = ()
    ) -> None:
        self.rank, self.size = launch.rank, launch.size
        self.parent = parent
        self.launch_ranks = tuple(launch_ranks or range(self.size))
        self.is_current = True
        """Whether this is the host of `current_world`. If not, its groups refuse all calls."""
        self.cache: dict[Hashable, Any] = {}
        """What lives until `release_resources`, such as pair groups."""
        self.failed_job_count = 0
        """Grows after a failed or interrupted job. Equal on all ranks of the current job."""
        hostname = socket.gethostname()
        gathered = launch.allgather((launch.host_leader, hostname, get_allowed_cpus()))
        self._leader_by_rank, hostnames, allowed_cpus = zip(*gathered, strict=True)
        self.ranks_by_host = self.group_by_host(range(self.size))
        self.local_ranks = self.filter_local_ranks(range(self.size))
        self.launch_local_rank: int = (
            parent.launch_local_rank if parent else self.local_ranks.index(self.rank)
        )
        """Among all of the cluster's ranks on this host. It selects the GPU."""
        self.is_single_machine: bool = (
            parent.is_single_machine if parent else len(set(hostnames)) == 1
        )
        self.address: str = parent.address if parent else "127.0.0.1"
        """Where the other ranks reach this one."""
        if not (parent or self.is_single_machine):
            self.address = _select_address(launch, hostnames)

        def broadcast_path(path: str) -> str:
            return str(launch.allgather(path)[self.local_ranks[0]])

        is_leader = self.rank == self.local_ranks[0]
        self._file_layout = HostFileLayout(self.size, len(self.local_ranks))
        with open_shared_file(self._file_layout.nbytes, is_leader, broadcast_path) as fd:
            self._fd = self._retain_descriptor(fd)
        self.store_path: str = parent.store_path if parent else ""
        """The path of a shared file for torch's `FileStore`, whose destructor also writes to it."""
        if not parent:
            with open_shared_file(0, is_leader, broadcast_path) as fd:
                self.store_path = f"/dev/fd/{os.dup(fd)}"
        # Each rank on this machine may have a different affinity mask.
        masks = [
            cpus for cpus, name in zip(allowed_cpus, hostnames, strict=True) if name == hostname
        ]
        self._is_oversubscribed: bool = (
            parent._is_oversubscribed
            if parent
            else len(masks) > count_usable_cpus(set().union(*masks))
        )
        self.state_table = RankStateTable(self._fd, self.rank, self.size, self._is_oversubscribed)
        network = launch.create_network() if len(self.ranks_by_host) > 1 else None
        if len(self.ranks_by_host) > 1 and not network:
            raise NbdistError("on several hosts, MPI must be initialised with THREAD_MULTIPLE")
        namespace = f"{self.launch_ranks} " if parent else ""
        self.remote_tracker: RemoteRankTracker | None = None
        if network:
            self.remote_tracker = RemoteRankTracker(
                network, self.state_table, self.rank, self.launch_ranks, namespace
            )
        # Last, as a barrier: a rank counts as dead until it has opened the state table.
        self.launch_id: tuple[float, str] = launch.allgather((time.time(), uuid.uuid4().hex))[0]
        """A timestamp and a token that are equal on all ranks, and unique to this launch."""

    def release_resources(self) -> None:
        """Drops the references by which this object would outlive its last group."""
        self.is_current = False
        self.cache.clear()
        if self.remote_tracker:
            self.remote_tracker.unregister_handlers()

    def group_by_host(self, ranks: Sequence[int]) -> list[list[int]]:
        ranks_by_leader: dict[int, list[int]] = {}
        for rank in ranks:
            ranks_by_leader.setdefault(self._leader_by_rank[rank], []).append(rank)
        return list(ranks_by_leader.values())

    def filter_local_ranks(self, ranks: Sequence[int]) -> list[int]:
        """Returns those of `ranks` that run on this host."""
        leader = self._leader_by_rank[self.rank]
        return [rank for rank in ranks if self._leader_by_rank[rank] == leader]

    def begin_job(self, job_id: int, excluded_ranks: Sequence[int]) -> None:
        """`excluded_ranks` do not run the job, and count as finished."""
        if self.remote_tracker:
            self.remote_tracker.begin_job(job_id, excluded_ranks)
        self.state_table.begin_job(job_id, excluded_ranks)

    def mark_ranks_dead(self, ranks: Sequence[int]) -> None:
        """Records deaths, which the state table detects only on this host."""
        if self.remote_tracker:
            self.remote_tracker.network.unreachable_ranks.update(ranks)

    def get_rank_state(self, rank: int) -> RankState:
        if self.remote_tracker and rank not in self.local_ranks:
            return self.remote_tracker.poll_status(rank).state
        return self.state_table.get_state(rank)

    def create_transport(
        self, name: str, ranks: Sequence[int], fd: int, offset: int = 0
    ) -> GroupTransport:
        """Selects a group's transport for host memory: shared memory, or MPI between hosts.

        `name` must be equal on all of `ranks`, and the file region on those of one host.
        """
        local_ranks = self.filter_local_ranks(ranks)
        layout = GroupLayout(name, self.rank, list(ranks), self.group_by_host(ranks), local_ranks)
        channel = open_channel(layout, self.state_table, fd, offset)
        if self.remote_tracker and len(local_ranks) < len(ranks):
            return MpiTransport(layout, self.remote_tracker, channel)
        return channel

    def create_world_transport(self) -> GroupTransport:
        offset = self._file_layout.world_offset
        return self.create_transport("world", range(self.size), self._fd, offset)

    def create_pair_transport(self, low: int, high: int, channel_index: int) -> GroupTransport:
        """For the ranks `low` < `high`, of which this is one. It does not contact the other."""
        name, pair = f"{low} {high} {channel_index}", (low, high)
        if len(self.filter_local_ranks(pair)) == 1:
            with open_shared_file(get_channel_bytes(1), True, lambda path: path) as fd:
                return self.create_transport(name, pair, fd)
        local_low, local_high = map(self.local_ranks.index, pair)
        offset = self._file_layout.get_pair_offset(local_low, local_high, channel_index)
        return self.create_transport(name, pair, self._fd, offset)

    def _retain_descriptor(self, fd: int) -> int:
        """Returns a duplicate of `fd` that is open for as long as this object exists."""
        duplicate = os.dup(fd)
        weakref.finalize(self, os.close, duplicate).atexit = False  # exit handlers use it
        return duplicate


def _select_address(launch: HostLaunch, hostnames: Sequence[str]) -> str:
    """A collective of several machines. Also makes the address's interface Gloo's default."""
    interface_by_address = get_interface_by_address()
    addresses_by_rank = launch.allgather([get_host_address(), *interface_by_address])
    peer = next(rank for rank, name in enumerate(hostnames) if name != hostnames[launch.rank])
    address = find_external_address(get_host_address(), addresses_by_rank[peer])
    if interface := interface_by_address.get(address):
        set_network_interface(interface, ["GLOO_SOCKET_IFNAME"])  # NCCL never prefers loopback
    return address


def cache_on_host[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Like `functools.cache`, in the `Host` that is the first of the positional arguments."""

    @functools.wraps(function)
    def get_cached(host: Host, *arguments: Hashable) -> Any:
        if (key := (function, arguments)) not in host.cache:
            host.cache.setdefault(key, cast(Any, function)(host, *arguments))
        return host.cache[key]

    return cast(Callable[P, T], get_cached)
