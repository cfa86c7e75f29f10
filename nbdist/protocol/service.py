"""The messages between a client and a cluster's service."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nbdist.serialization import Endpoint
from nbdist.tracking.detached.messages import RunRequest
from nbdist.tracking.run import Run

from .kernel_state import ReloadTarget
from .search import TrialPruning
from .sweeps import SweepPlan, SweepProgress

HEARTBEAT_SECONDS = 1
"""A supervisor process sends its messages in lists, and an empty list after this long a pause."""


@dataclass(frozen=True)
class JobSpec:
    """A request to run `task(shell, *arguments)`, a function of `engine`, on `ranks`."""

    task: Callable[..., Any]
    arguments: tuple[Any, ...]
    ranks: Sequence[int]
    """In ascending order."""
    run_name: str | None = None
    timeout_seconds: float | None = None
    plot: bool = True
    get_source: Callable[[], str] | None = None
    """Returns the user's code, for the runs that it logs. None for an internal job."""
    max_restarts: int = 0
    """How often it may run again, on new ranks, after a rank's death."""
    profile: bool = False
    sweep: SweepPlan | None = None
    """Makes it run once for each trial. Its one argument is then the trials' common request."""
    trial_run: Run | None = None
    """From `begin_trial_run`. With `has_own_world`, the job logs to it but does not end it."""
    has_own_world: bool = False
    """Whether the task's world is `ranks` alone, numbered from 0, instead of the whole cluster."""
    pruning: TrialPruning | None = None
    """If its trial is pruned, the job returns normally, with the `final_status` "pruned"."""


class ClientState(NamedTuple):
    """The state of the client's process, which a supervisor process adopts before a job."""

    working_directory: str | None
    path: list[str]
    environment: dict[str, str]
    reloads: list[ReloadTarget]
    """Those since the client's previous state, oldest first."""
    debug_command: str


class ClusterInfo(NamedTuple):
    """The properties of a cluster that change only when its ranks are replaced."""

    settings: Any
    """A `supervisor.launchers.settings.Settings`."""
    endpoint: Endpoint


@dataclass
class JobInfo:
    """Describes a job or restart to a client that did not request it."""

    request_id: str
    source: str
    ranks: Sequence[int]
    plot: bool
    start_time: float
    end_time: float | None = None
    has_succeeded: bool = False
    is_restartable: bool = False
    """Whether it has `max_restarts`, and so reserves all ranks."""
    sweep: SweepProgress | None = None
    """The initial state, if it is a sweep."""


@dataclass
class ClientMessage:
    """To a supervisor process. A request has a new random id, and gets one `Outcome`."""

    request_id: str


@dataclass
class AttachRequest:
    """A connection's first message, which takes the cluster over from any other client."""

    client_pid: int


@dataclass
class SubmitRequest(ClientMessage):
    """Runs a job. The outcome's value is the list of its payloads."""

    spec: JobSpec
    state: ClientState


@dataclass
class RestartRequest(ClientMessage):
    """Has the arguments of `ClusterService.restart`."""

    settings: Any
    restore_spec: JobSpec | None
    state: ClientState


@dataclass
class StopRequest(ClientMessage):
    """Stops the ranks. The process exits once its client has disconnected."""


@dataclass
class CallRequest(ClientMessage):
    """Calls a method of `DirectService`, concurrently with all other requests."""

    method: Callable[..., Any]
    arguments: tuple[Any, ...]


@dataclass
class RunExchangeRequest(ClientMessage):
    """Calls `RunSession.exchange_updates`, concurrently with all other requests."""

    run_request: RunRequest
    state: ClientState | None
    """Sent with a handover, since the run's uploader needs the client's settings."""


@dataclass
class InterruptNotice(ClientMessage):
    """The user has interrupted the request once more."""


@dataclass
class PromptAnswer(ClientMessage):
    """Answers a `PromptOpened`, with a line or with the exception that `input` raised."""

    answer: str | BaseException


@dataclass
class Acknowledgement(ClientMessage):
    """The client has handled the `Outcome`, so no later client is told of it."""


@dataclass
class AttachReply:
    """The first message to a client. The retained events of `jobs` follow it."""

    cluster: ClusterInfo
    jobs: list[JobInfo]
    """Those that are running, or whose outcome no client has acknowledged. Oldest first."""


@dataclass
class TakeoverNotice:
    """The last message to a client, after another has attached."""

    client_pid: int


@dataclass
class Event:
    """To a client, about one request. Most stand for a method of `JobObserver`."""

    request_id: str


@dataclass
class TextWritten(Event):
    rank: int
    stream_name: str
    text: str


@dataclass
class DisplayPublished(Event):
    rank: int
    message_type: str
    content: dict[str, Any]


@dataclass
class RankFinished(Event):
    rank: int


@dataclass
class NoticePosted(Event):
    text: str


@dataclass
class RunUpdated(Event):
    run_id: str


@dataclass
class TextPrinted(Event):
    """The supervisor process itself has printed `text` while it handled the request."""

    stream_name: str
    text: str


@dataclass
class PromptOpened(Event):
    """A debugger waits for a `PromptAnswer`. Any further event of the request cancels that."""

    prompt: str


@dataclass
class PromptCancelled(Event):
    pass


@dataclass
class Outcome(Event):
    """The last event of a request."""

    value: Any
    error: BaseException | None
    cluster: ClusterInfo
