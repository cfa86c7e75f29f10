"""Types of the extension module that bindings.cpp defines."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

BFLOAT16: np.dtype[np.void]
"""The structured dtype that represents bfloat16, which NumPy lacks."""

RANGE_BYTES: int
"""The size of the header that precedes the codes of a quantised chunk."""

class RankState(enum.Enum):
    """A rank's state in the current job. A rank that has not begun the job yet is `RUNNING`."""

    RUNNING = 0
    FINISHED = 1
    FAILED = 2
    INTERRUPTED = 3
    DEADLOCKED = 4
    DEAD = 5

class FaultKind(enum.Enum):
    """Why a call could not complete. channel.hpp describes each value."""

    MISMATCH = 0
    PEER_EXITED = 1
    TIMEOUT = 2
    PARTIAL_TRANSFER = 3
    CLOSED = 4
    BUSY = 5
    STALE_THREAD = 6
    FORKED = 7

class Fault(Exception):
    """A call could not complete. `args` is the kind and the responsible ranks' channel indices."""

    args: tuple[FaultKind, list[int]]

def create_memory_file() -> int:
    """Returns the descriptor of a new anonymous in-memory file, or -1 if the platform has none."""

def reduce_arrays(sources: list[NDArray[Any]], target: NDArray[Any], op: str, /) -> None:
    """Reduces contiguous `sources` in order, like a collective. `target` may be one of them."""

def view_tensors(tensors: list[Any], /) -> list[NDArray[Any]] | None:
    """Returns writable views of plain, strided CPU tensors with real floating-point dtypes.

    It returns None if any item is something else, or if any two elements may share memory.
    """

def hash_dense_layouts(tensors: list[Any], /) -> int | None:
    """Hashes dtypes, shapes and strides. None if `view_tensors` is, or if a tensor has gaps."""

def set_socket_linger(seconds: int, /) -> None:
    """Keeps this process's sockets open for `seconds` after it dies."""

def quantise(values: NDArray[np.float32], codes: NDArray[np.uint8], /) -> None:
    """Encodes `values` as 8-bit `codes`, whose size must be `values.size + RANGE_BYTES`."""

def dequantise(
    codes: NDArray[np.uint8], values: NDArray[np.float32], weight: float, accumulate: bool, /
) -> None:
    """Writes each decoded value times `weight` to `values` or, with `accumulate`, adds it."""

def set_stale_threads(native_ids: Sequence[int], /) -> None:
    """Replaces the set of threads whose calls fail with `FaultKind.STALE_THREAD`."""

def check_thread_allowed() -> None:
    """Raises `Fault` if the current thread is stale."""

class RankStateTable:
    """The job id and state of each rank of a host, mapped from the start of the file `fd`.

    A rank counts as dead until it has constructed its table, and once it closes any descriptor of
    the file. `is_oversubscribed` means that ranks outnumber CPUs, and disables spinning.
    """

    def __init__(self, fd: int, rank: int, rank_count: int, is_oversubscribed: bool, /) -> None: ...
    @staticmethod
    def get_required_bytes(rank_count: int, /) -> int: ...
    @property
    def job_id(self) -> int: ...
    @property
    def wait_seconds(self) -> float:
        """The seconds that this rank has spent waiting for peers in collectives."""

    def add_wait_time(self, seconds: float, /) -> None: ...
    def get_spans(self) -> list[tuple[float, float, float, str, int, int, int]]:
        """Returns recent calls as (begin, duration, wait, name, bytes, channel_id, group size)."""

    def begin_job(self, job_id: int, excluded_ranks: Sequence[int], /) -> None:
        """`job_id` must increase. `excluded_ranks` do not run the job, and count as finished."""

    def end_job(self, state: RankState, /) -> None: ...
    def get_state(self, rank: int, /) -> RankState: ...

class TransferGuard:
    """Synchronizes the ranks of a guarded transfer. Valid only until `transfer` returns."""

    def synchronize(self) -> None:
        """Uninterruptible barrier; entering it commits this rank to completing the collective."""

    def check_peers(self) -> None:
        """Raises `Fault` if a peer has died or aborted."""

class Channel:
    """The shared-memory transport of one group. See `collectives.transports.base`.

    `out` is a preferred destination. If `x` is a single array, and `out` is a writable C-contiguous
    array with the result's dtype and element count that does not overlap `x`, the result is written
    to `out`, which is returned. Otherwise a new array is returned. Ranks may differ in `out`.
    If the call raises, `out` may be partly written.
    """

    def __init__(
        self,
        fd: int,
        offset: int,
        state_table: RankStateTable,
        members: Sequence[int],
        index: int,
        /,
    ) -> None: ...
    @staticmethod
    def get_required_bytes(rank_count: int, /) -> int: ...
    @property
    def channel_id(self) -> int: ...
    @property
    def call_count(self) -> int: ...
    @property
    def blocked_step(self) -> int:
        """The id of the step in which this rank sleeps without a deadline, or 0."""

    @property
    def blocked_thread_id(self) -> int:
        """The native id of the thread that sleeps in `blocked_step`, or 0 if that is 0."""

    @property
    def peers_are_waiting(self) -> bool: ...
    def get_absent_ranks(self, step: int, /) -> list[int]: ...
    def abort(self) -> None: ...
    def locate_in_arena(self, address: int, /) -> tuple[int, int]:
        """Returns a hash of `address`'s arena and offset, and the arena's stride, or (0, 0)."""

    def add_arena(self, fd: int, stride: int, /) -> NDArray[np.uint8]: ...
    def run_guarded_transfer(
        self,
        name: str,
        nbytes: int,
        label: str,
        metadata: int,
        transfer: Callable[[TransferGuard], object],
        /,
    ) -> bool:
        """Verifies that all ranks made this call, then runs `transfer`.

        Returns False, without running it, if `metadata` differs between ranks.
        """

    def barrier(self, label: str, timeout: float | None, /) -> bool: ...
    def broadcast(self, x: object, root: object, inplace: object, label: str, /) -> Any: ...
    def allreduce(self, x: object, op: object, inplace: object, label: str, /) -> Any: ...
    def reduce_scatter(self, x: object, op: object, label: str, out: object = None, /) -> Any: ...
    def allgather(self, x: object, label: str, out: object = None, /) -> Any: ...
    def alltoall(self, x: object, splits: object, label: str, out: object = None, /) -> Any: ...
