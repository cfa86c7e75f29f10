"""The interface between a group and the transport that moves its data."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

type Array = NDArray[Any]


class GroupLayout(NamedTuple):
    """The members of a group and their hosts. All ranks are world ranks."""

    name: str
    """Identifies the group, and is the same on all its members."""
    rank: int
    """Of this process."""
    ranks: list[int]
    ranks_by_host: list[list[int]]
    local_ranks: list[int]
    """The members on this process's host."""


class Transport(Protocol):
    """Moves arrays between the ranks of one group.

    `x` is an array, or a list or tuple of arrays, and `root` is a world rank. Each call first
    checks that all ranks made the same call with the same `label`, and raises `nbdist.core.Fault`
    if it cannot complete.

    `out` is a preferred destination. The result is written there, and `out` itself is returned, if
    `x` is a single array and `out` is writable, C-contiguous, has the result's dtype and element
    count, and does not overlap `x`. Otherwise the result is a new array and `out` is untouched.
    """

    def broadcast(self, x: object, root: Any, inplace: Any, label: str, /) -> Any: ...

    def allreduce(self, x: object, op: Any, inplace: Any, label: str, /) -> Any: ...

    def reduce_scatter(self, x: object, op: Any, label: str, out: Any = None, /) -> Any: ...

    def allgather(self, x: object, label: str, out: Any = None, /) -> Any: ...

    def alltoall(self, x: object, splits: Any, label: str, out: Any = None, /) -> Any: ...


class TransferGuard(Protocol):
    """Synchronises the ranks while another transport moves their data."""

    def synchronize(self) -> None:
        """Uninterruptible barrier; entering it commits this rank to completing the collective."""

    def check_peers(self) -> None:
        """Raises `Fault` if a peer has died or aborted the collective."""


class HostTransport(Transport, Protocol):
    """A transport for NumPy arrays, which are in host memory.

    One that serves as a group's `fast_path` receives users' arguments unvalidated, because
    validating them in Python would cost as much as a small collective. For arguments that it does
    not support, it returns None without contacting its peers.
    """

    @property
    def call_count(self) -> int:
        """The number of calls that this rank has begun in the current job."""

    def barrier(self, label: str, timeout: float | None, /) -> bool | None: ...

    def run_guarded_transfer(
        self,
        name: str,
        nbytes: int,
        label: str,
        token: int,
        transfer: Callable[[TransferGuard], object],
        /,
    ) -> bool | None:
        """Checks that all ranks called the collective `name`, and then runs `transfer`.

        Returns False without running it if `token` differs between ranks. If `transfer` raises,
        the peers raise too.
        """


class GroupTransport(HostTransport, Protocol):
    """A group member's transport: the core's `Channel` on one host, `MpiTransport` on several."""

    @property
    def blocked_step(self) -> int:
        """The step in which this rank waits without a timeout, or 0. Thread-safe."""

    @property
    def blocked_thread_id(self) -> int:
        """The native id of the thread that waits in `blocked_step`, or 0. Thread-safe."""

    @property
    def peers_are_waiting(self) -> bool:
        """Whether all peers have begun the call that this rank would make next."""

    def get_absent_ranks(self, step: int, /) -> list[int]:
        """Returns the indices, in the group, of the ranks that have not reached `step`."""

    def add_arena(self, fd: int, stride: int, /) -> Any:
        """Maps a file that the members on this host share, and returns this rank's part of it."""


class NullTransport:
    """A transport that returns None for every call, which sends the caller to its slow path."""

    call_count = 0

    def allreduce(self, x: Any, op: Any, inplace: Any, label: str, /) -> Any:
        return None

    def _decline_call(self, *_: object) -> None:
        return None

    barrier = run_guarded_transfer = _decline_call
    broadcast = reduce_scatter = allgather = alltoall = _decline_call
