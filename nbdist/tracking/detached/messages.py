"""The request and the reply of one exchange between a `RunClient` and its `RunSession`."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..loggers import WriterState
from ..run import LoggerCall, RunHeader
from .shared_run import RunChanges


class Handover(NamedTuple):
    """Makes the receiver the writer of an open run, which the sender has stopped writing."""

    header: RunHeader
    path: Path
    writer_states: Mapping[str, WriterState]
    """By logger."""


class RunRequest(NamedTuple):
    """What a client has changed, and what it needs."""

    changes: Sequence[RunChanges] = ()
    handover: Handover | None = None
    """Of a run from the client's `start_run`. Its points are in `changes`."""
    superseded_ids: Collection[str] = ()
    """Open runs that no later job may log to. They end once no job is running."""
    required_ids: Collection[str] = ()
    """Runs that the client needs a mirror of, besides the open and the newest one."""
    forgotten_ids: Collection[str] = ()
    """Ended runs that the client deletes, or resumes from their files."""
    api_keys: Collection[str] = ()
    """To keep out of the store."""
    experiment_keys: Collection[str] = ()
    """Of the external experiments that the client holds, whose calls it handles."""
    save_timeout: float | None = None
    """If given, the reply waits at most this many seconds for `changes` to be saved."""
    is_first: bool = False
    """Whether the reply has only the headers of new runs, so that its size is bounded."""
    is_last: bool = False
    """Whether the ranks have stopped, so that all runs end, except that of `reclaimed_id`."""
    reclaimed_id: str | None = None


class RunReply(NamedTuple):
    """What has changed in the supervisor process since the previous reply."""

    new_runs: Sequence[RunHeader]
    changes: Sequence[RunChanges]
    paths: Mapping[str, Path]
    """By id, the files of the runs that later replies may change."""
    writer_pid: int
    notices: Sequence[tuple[str, bool]]
    open_run_id: str | None
    newest_run_id: str | None
    is_open_run_in_use: bool
    """Whether a running or queued job may log to the open run."""
    api_keys: Collection[str]
    logger_calls: Sequence[LoggerCall]
    """For the client's experiments."""
    handover: Handover | None
    """Of the request's `reclaimed_id`."""
