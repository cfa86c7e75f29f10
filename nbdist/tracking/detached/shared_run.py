"""One of two copies of a run, both of which may change."""

from array import array
from collections import UserDict
from collections.abc import Callable
from typing import Any, NamedTuple

from ..deltas import RunCursor, RunDelta, apply_delta
from ..run import SOURCE_SEPARATOR, Run
from ..series import SERIES_KINDS, SeriesId, SeriesKey, SeriesKind, SeriesTable

_HEADER_FIELDS = ("traceback", "status", "final_status", "world_size", "spans_cells", "resume_time")


class RunChanges(NamedTuple):
    """What one copy of a run has that the other lacks."""

    run_id: str
    delta: RunDelta | None
    fields: dict[str, Any]
    """The attributes of `Run` that have been assigned."""
    sources: list[str]


class DeferredPoints(UserDict[SeriesKey, array[float]]):
    """The points of a mirror until they have arrived. Any access calls `fetch_points`."""

    def __init__(
        self, run: Run, fetch_points: Callable[[], None], kind: SeriesKind = "metric"
    ) -> None:
        self._run, self._fetch_points, self._kind = run, fetch_points, kind

    @property
    def data(self) -> SeriesTable:  # type: ignore[override]
        self._fetch_points()
        table = self._run.get_series_table(self._kind)
        return {} if table is self else table

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.data,)


def replace_deferred_points(run: Run, delta: RunDelta | None = None) -> None:
    """Gives a mirror the points of its first `delta`, or none."""
    for kind in reversed(SERIES_KINDS):  # `run.points` last, since it tells whether any is deferred
        run.set_series_table(kind, delta.select_points(kind) if delta else {})


class SharedRun:
    """Reads the changes of `run`, and applies those of the other copy without echoing them.

    Both copies begin as `header`, with no points. Other threads may change `run` at any time.

    Args:
        run: This process's copy.
        is_mirror: Whether the other copy is the one that is saved and uploaded.
    """

    def __init__(self, run: Run, *, is_mirror: bool) -> None:
        self.run = run
        self._is_mirror = is_mirror
        self._cursor = RunCursor(run, takes_logger_calls=is_mirror, takes_files=is_mirror)
        self.header = self.confirmed_header = self._cursor.previous_header
        self._fields = {name: getattr(self.header, name) for name in _HEADER_FIELDS}
        self._fields["activity"] = {}
        self._sources = {""}
        self.may_have_changes = True
        """False once the run has been read as ended. The saver is told of any later change."""
        self._unsent_points: dict[SeriesId, array[float]] = {}
        """Logged here, and followed in their series by points of the other copy."""

    def read_changes(self) -> RunChanges | None:
        """Returns None if the other copy lacks nothing."""
        if isinstance(self.run.points, DeferredPoints):
            return None
        # Before the delta, so that a run that arrives as ended has all its points.
        status = self.run.status  # first, so that a failed run has its traceback
        values = {name: getattr(self.run, name) for name in self._fields} | {"status": status}
        fields = {name: value for name, value in values.items() if value != self._fields[name]}
        self._fields, self.may_have_changes = values, values["status"] == "running"
        all_sources = self.run.source.split(SOURCE_SEPARATOR)
        sources = [source for source in all_sources if source not in self._sources]
        self._sources.update(sources)
        delta = self._cursor.read_delta()
        if unsent_points := self._unsent_points:
            self._unsent_points = {}
            delta = delta or RunDelta(self._cursor.previous_header._replace(params={}), {})
            for key, points in unsent_points.items():
                delta.series[key] = points + delta.series.get(key, array("d"))
        if delta or fields or sources:
            return RunChanges(self.run.id, delta, fields, sources)
        return None

    def confirm_changes(self) -> None:
        """Records that the other copy has received all that `read_changes` has returned."""
        self.confirmed_header = self._cursor.previous_header

    def apply_changes(self, changes: RunChanges) -> None:
        if changes.delta:
            self._apply_delta(changes.delta)
        for source in changes.sources:
            self.run.add_source(source)
        self._sources.update(changes.sources)
        self._fields |= changes.fields
        self.may_have_changes |= self._fields["status"] == "running"  # after a restart
        for name, value in changes.fields.items():
            # A client ends only an open run, so that it cannot hide a failure.
            if self._is_mirror or name != "status" or self.run.status == "running":
                setattr(self.run, name, value)

    def _apply_delta(self, delta: RunDelta) -> None:
        cursor = self._cursor
        if isinstance(self.run.points, DeferredPoints):
            cursor.offsets = {key: len(points) for key, points in delta.series.items()}
            replace_deferred_points(self.run, delta)
            delta = delta._replace(series={})
        apply_delta(self.run, delta._replace(header=delta.header._replace(status="running")))
        for key, points in delta.series.items():
            offset = cursor.offsets.get(key, 0)
            end = cursor.offsets[key] = len(self.run.get_raw_points(*key))
            if end - offset > len(points):  # `log` takes no lock, so the order is unknown
                tail = self.run.get_raw_points(*key)[offset:end].tobytes()
                own_points = tail.replace(points.tobytes(), b"", 1)
                self._unsent_points.setdefault(key, array("d")).frombytes(own_points)
        if delta.is_edited:
            previous = cursor.previous_header
            cursor.previous_header = previous._replace(
                name=delta.header.name if delta.is_renamed else previous.name,
                params=delta.param_edits.apply_to(previous.params.copy()),
            )
