"""The messages between the supervisor and a rank's agent. A receiver dispatches on their type.

Each is pickled into the buffer of a Jupyter message of type `JUPYTER_MESSAGE_TYPE`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nbdist.collectives.replicas import ReplicaKey, ReplicaStatus
from nbdist.collectives.shard_usage import ShardUsage
from nbdist.errors import Failure
from nbdist.serialization import SerializedPayload
from nbdist.tracking.attempts import Attempt
from nbdist.tracking.run import Run
from nbdist.tracking.sender import TrackingUpdate

from .kernel_state import KernelState, ModuleCopy
from .profiles import RankProfile
from .ranks import RankInfo

JUPYTER_MESSAGE_TYPE = "nbdist_message"
PROGRESS_BAR_TYPE = "progress_bar"
"""The type of a `DisplayOutput` whose content is a tqdm bar's `id`, `text` and `is_closed`."""
STOP_TIMEOUT_SECONDS = 1.25
"""How long an interrupted rank has to reach the same point of the program as its peers."""


def get_engine_name(rank: int) -> str:
    """Returns the address of `rank`. ipyparallel's engine ids need not match the MPI ranks."""
    return f"rank-{rank}"


class ShellMessage:
    """To a rank. These are queued, and handled in order on its main thread."""


@dataclass
class InfoRequest(ShellMessage):
    """The handshake, which a rank answers with an `InfoReply`."""


@dataclass
class JobRequest(ShellMessage):
    """Runs `task(shell, *arguments)`. The rank answers with a `JobResult`."""

    job_id: int
    task: Callable[..., Any]
    """A function of `engine`, which takes the shell as those of `engine.tasks` do."""
    arguments: tuple[Any, ...]
    excluded_ranks: list[int]
    """The ranks outside the job, for which a collective must not wait."""
    failed_job_count: int
    runs_user_code: bool
    default_run: Run
    open_run: Run | None
    kernel_state: KernelState | None = None
    """None if it has not changed since the rank's previous job."""
    replicas_to_synchronize: list[ReplicaKey] = field(default_factory=list)
    attempt: Attempt | None = None
    """None unless the job has `max_restarts`."""
    profile: bool = False
    plot: bool = False
    """Whether its points are drawn as they arrive, and so are reported more often."""
    pruning_metric: str | None = None
    """The metric whose `log` calls may end the job, as `protocol.pruning` describes."""
    own_world_ranks: tuple[int, ...] = ()
    """The job's ranks if they are its world, and otherwise empty."""

    @property
    def has_own_world(self) -> bool:
        return bool(self.own_world_ranks)


@dataclass
class QueryRequest(ShellMessage):
    """Calls `query(kernel, *arguments)` outside any job. The rank answers with a `Reply`."""

    request_id: int
    query: Callable[..., Any]
    """A function of `engine`, which takes the kernel as those of `engine.queries` do."""
    arguments: tuple[Any, ...]


@dataclass
class ReleaseRequest(ShellMessage):
    """Frees the payload of the rank's last `JobResult`, which the kernel no longer needs."""


@dataclass
class ExitRequest(ShellMessage):
    """Makes the rank exit normally."""


class ControlMessage:
    """To a rank. These are handled on its control thread, and so also while a job runs."""


@dataclass
class InterruptRequest(ControlMessage):
    """Raises `KeyboardInterrupt` in a job, even if the job has not started yet."""

    job_id: int
    is_immediate: bool
    """Otherwise, a job's first interrupt waits up to `STOP_TIMEOUT_SECONDS` for a collective."""


@dataclass
class SnapshotRequest(ControlMessage):
    """Answered with a `Reply` whose value is a `RankSnapshot`."""

    request_id: int


@dataclass
class BusyQueryRequest(ControlMessage):
    """Like a `QueryRequest`, for a `query` that is safe on another thread."""

    request_id: int
    query: Callable[..., Any]
    arguments: tuple[Any, ...] = ()


@dataclass
class DeadlockNotice(ControlMessage):
    """Makes the blocked collectives of a deadlocked job raise."""

    job_id: int


@dataclass
class DeadRanksNotice(ControlMessage):
    """Lists all dead ranks, since a rank detects only the deaths on its own host."""

    ranks: list[int]


@dataclass
class PromptReply(ControlMessage):
    """The answer to a `PromptRequest`."""

    job_id: int
    answer: str | BaseException
    """The line that the user typed, or the exception that the debugger's `input` raises."""


@dataclass
class DeliveryAck(ControlMessage):
    """The answer to a `DeliveryAckRequest`."""

    request_id: int


class RankMessage:
    """From a rank. These share one channel, so a `JobResult` follows all of its job's output."""


@dataclass
class InfoReply(RankMessage):
    """The answer to an `InfoRequest`."""

    info: RankInfo


@dataclass
class Reply(RankMessage):
    """The answer to a `QueryRequest`, a `BusyQueryRequest` or a `SnapshotRequest`."""

    request_id: int
    value: Any


@dataclass
class TextOutput(RankMessage):
    """A chunk of "stdout" or "stderr", which may end within a line."""

    stream_name: str
    text: str
    end_offset: int
    """How many bytes of the stream precede the next chunk, counted from the rank's start."""


@dataclass
class DisplayOutput(RankMessage):
    """Rich output. IPython sends it as an ordinary Jupyter message, which the client wraps."""

    message_type: str
    content: dict[str, Any]


@dataclass
class OutputBatch(RankMessage):
    """Consecutive output, which the client unpacks. A message for each would be slow."""

    messages: list[TextOutput | DisplayOutput]


@dataclass
class ModuleReport(RankMessage):
    """The user's modules and the torch that a rank on another host has just loaded or checked."""

    copies: list[ModuleCopy]


@dataclass
class PromptRequest(RankMessage):
    """A debugger on the rank waits for a `PromptReply`."""

    job_id: int
    prompt: str
    is_first: bool
    """Whether the debugger has just opened, so that other ranks may be about to open theirs."""


@dataclass
class JobReport(RankMessage):
    """What the rank has logged and measured since its previous report."""

    job_id: int
    tracking: TrackingUpdate


@dataclass
class DeliveryAckRequest(RankMessage):
    """Asks for a `DeliveryAck` once the rank's earlier messages have been handled."""

    request_id: int
    save_timeout: float = 0
    """How long the reply may wait for their runs to be saved."""


@dataclass
class JobResult(RankMessage):
    """The end of a job on one rank."""

    job_id: int
    payload: SerializedPayload | None = None
    failure: Failure | None = None
    final_report: JobReport | None = None
    replica_statuses: dict[ReplicaKey, ReplicaStatus] = field(default_factory=dict)
    shard_usage: ShardUsage | None = None
    profile: RankProfile | None = None
