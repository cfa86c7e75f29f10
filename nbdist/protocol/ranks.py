"""Records that describe a rank. Messages of `jobs` carry them."""

from collections.abc import Mapping
from typing import NamedTuple

STREAM_NAMES = ("stdout", "stderr")


class RankInfo(NamedTuple):
    """The properties of a rank that are fixed at its start."""

    pid: int
    gpu: str
    """The UUID of its GPU, or "" if it has none."""
    host: str
    boot_time: float
    """Of its host. It tells apart machines that have the same host name."""
    device: str
    threads: str
    mpi: str
    transport: str


class Frame(NamedTuple):
    """One entry of a Python stack."""

    file: str
    line: int
    function: str
    source: str = ""


class TorchWait(NamedTuple):
    """A call on a Gloo or NCCL group, which each of `ranks` must match."""

    group_id: str
    ranks: tuple[int, ...]
    matching_names: tuple[str, ...]
    call_count: int
    """The number of calls with `matching_names` that each of `ranks` must have made."""


class RankSnapshot(NamedTuple):
    """What a rank is executing and waiting for at one instant."""

    stack: tuple[Frame, ...]
    """The job's frames, outermost first, without those of nbdist and IPython."""
    waits: tuple[frozenset[int], ...] = ()
    """For each collective in which the rank is blocked, the ranks that have not entered it."""
    blocked: bool = False
    """Whether none of its threads can continue until one of those collectives completes."""
    progress: object = None
    """Differs between two snapshots if the rank has made observable progress."""
    has_package_threads: bool = False
    """Whether an installed package runs a thread that `blocked` does not account for."""
    is_ending: bool = False
    """Whether the user's code has ended, and only cleanup such as a traceback remains."""
    torch_wait: TorchWait | None = None
    """The call for which the main thread waits. Only the peers' counts show who is absent."""
    torch_call_counts: Mapping[str, Mapping[str, int]] = {}
    """By group id and the name of the call."""
