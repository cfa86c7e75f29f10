"""Keeps copies of a run in different processes synchronized, by sending only what is new."""

from array import array
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from .media.artifacts import Artifact
from .media.files import FileOperation
from .restarts import Restart
from .run import LoggerCall, Run, RunHeader
from .run_params import ParamEdits, compute_edits
from .series import LOGGED_KINDS, SERIES_KINDS, SeriesId, SeriesKey, SeriesKind


class RunDelta(NamedTuple):
    """The message that carries a run's current header and its new points."""

    header: RunHeader
    """Its `params` are empty, except in a cursor's first delta and if `is_edited`."""
    series: dict[SeriesId, array[float]]
    logger_calls: Sequence[LoggerCall] = ()
    is_renamed: bool = False
    param_edits: ParamEdits = ParamEdits({}, [])
    restarts: Mapping[SeriesId, tuple[Restart, ...]] = {}
    """All of `Run.restarts`."""
    artifacts: Sequence[Artifact] = ()
    file_operations: Sequence[FileOperation] = ()
    """They complete the files of `series` and `artifacts`, unless earlier ones have."""
    restart_ranks: Sequence[int] = ()
    """For `mark_steps_replaceable`, before the points of `series`."""

    @property
    def is_edited(self) -> bool:
        """Whether the name or the parameters have changed since the previous delta."""
        return self.is_renamed or bool(self.param_edits)

    @property
    def points(self) -> dict[SeriesKey, array[float]]:
        """The new points of metrics."""
        return self.select_points("metric")

    @property
    def has_logged_points(self) -> bool:
        """Whether it has artifacts, or points other than samples of resource use."""
        return bool(self.artifacts) or any(kind in LOGGED_KINDS for _, kind in self.series)

    def select_points(self, kind: SeriesKind) -> dict[SeriesKey, array[float]]:
        return {key: points for (key, other), points in self.series.items() if other == kind}


class RunCursor:
    """Reads successive deltas of a growing run, from any thread.

    Args:
        run: The run to read.
        takes_logger_calls: Whether it removes `run.logger_calls`, as only one cursor may.
        takes_files: Whether it removes the queue of `run.files`, for the process that saves it.
        is_partial: Whether `run` is a rank's copy, whose restarts' indices fit no other copy.
        kinds: The kinds of series to read.
    """

    def __init__(
        self,
        run: Run,
        *,
        takes_logger_calls: bool = True,
        takes_files: bool = False,
        is_partial: bool = False,
        kinds: Collection[SeriesKind] = SERIES_KINDS,
    ) -> None:
        self.run = run
        self._kinds, self._is_partial = kinds, is_partial
        self.offsets: dict[SeriesId, int] = {}
        """By series, the length of the part that the receiver has."""
        self.artifact_count = 0
        self._takes_logger_calls, self._takes_files = takes_logger_calls, takes_files
        self._metadata: object = None
        self.skip_edits()

    def skip_edits(self) -> None:
        """Takes the current name and parameters as known to the receiver."""
        self.previous_header = self.run.copy_header()

    def read_delta(self) -> RunDelta | None:
        """Returns None if nothing has changed since the previous call."""
        header, new_points = self.run.copy_header(), {}
        for series_id in self.run.list_series_ids(self._kinds):
            offset = self.offsets.get(series_id, 0)
            if tail := self.run.get_raw_points(*series_id)[offset:]:
                new_points[series_id], self.offsets[series_id] = tail, offset + len(tail)
        artifacts = list(self.run.artifacts)[self.artifact_count :]
        self.artifact_count += len(artifacts)
        # After the points and the artifacts, so that none precedes its file.
        operations = self.run.files.pop_operations() if self._takes_files else []
        call_count = len(self.run.logger_calls) if self._takes_logger_calls else 0
        calls = [self.run.logger_calls.popleft() for _ in range(call_count)]
        restarts = self.run.restarts  # after the points, so that none precedes its restart
        restart_ranks = []
        if self._is_partial:
            restarts, unsent_ranks = {}, self.run.unsent_restart_ranks
            restart_ranks = [unsent_ranks.pop() for _ in range(len(unsent_ranks))]
        previous = self.previous_header
        metadata = header.status, header.logger_keys, header.result_size, restarts
        param_edits = compute_edits(previous.params, header.params)
        is_renamed = header.name != previous.name
        delta = RunDelta(
            header,
            new_points,
            calls,
            is_renamed,
            param_edits,
            restarts,
            artifacts,
            operations,
            restart_ranks,
        )
        if self._metadata and not delta.is_edited:
            delta = delta._replace(header=header._replace(params={}))
        has_content = new_points or calls or artifacts or operations or restart_ranks
        has_changed = has_content or delta.is_edited or metadata != self._metadata
        self.previous_header, self._metadata = header, metadata
        return delta if has_changed else None


def apply_delta(run: Run, delta: RunDelta) -> None:
    """Merges a delta from another copy of `run`. A failure on any rank decides the status."""
    header = delta.header
    run.files.add_operations(delta.file_operations)
    run.artifacts.update(dict.fromkeys(delta.artifacts))
    run.result_size = run.result_size or header.result_size
    for rank in delta.restart_ranks:
        run.mark_steps_replaceable(rank)
    if restarts := {
        k: v for k, v in delta.restarts.items() if len(v) > len(run.restarts.get(k, ()))
    }:
        run.restarts = run.restarts | restarts
    for (key, kind), points in delta.series.items():
        run.append_points(key, points, kind)
    for rank, keys in header.logger_keys.items():
        for logger, logger_key in keys.items():
            run.add_logger_key(rank, logger, logger_key)
    run.logger_calls.extend(delta.logger_calls)
    if delta.is_renamed:
        run.name = header.name
    run.param_state.apply_edits(delta.param_edits)
    has_ended = header.status != "running" and header.resume_time >= run.resume_time
    if has_ended and run.status in ("running", "finished"):
        run.status = header.status
