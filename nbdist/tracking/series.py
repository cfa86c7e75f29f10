"""A run's series, of three kinds that are sent, restarted and stored in the same way."""

from array import array
from collections.abc import Iterable, MutableMapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from .restarts import RemainingPoints, Restart

type SeriesKind = Literal["metric", "system", "media"]
type SeriesKey = tuple[str, int]
"""A name and a rank."""
type SeriesId = tuple[SeriesKey, SeriesKind]
type SeriesTable = MutableMapping[SeriesKey, array[float]]
"""Flat triples of step, time and value, so that appending a point is atomic.

They only grow, and so include superseded points. `RunSeries.read_points` omits those.
"""

_TABLE_FIELDS: dict[SeriesKind, str] = {
    "metric": "points",
    "system": "system_points",
    "media": "media_points",
}
SERIES_KINDS = tuple(_TABLE_FIELDS)
LOGGED_KINDS: tuple[SeriesKind, ...] = "metric", "media"
"""Those that the user's code logs. External loggers receive them, and a restart repeats them."""


@dataclass(eq=False, repr=False, kw_only=True)
class RunSeries:
    """The part of `Run` that holds its points."""

    points: SeriesTable = field(default_factory=dict)
    """The metrics."""
    system_points: SeriesTable = field(default_factory=dict)
    """The ranks' resource use. A step is the index of a sample."""
    media_points: SeriesTable = field(default_factory=dict)
    """A value identifies a file."""
    restarts: dict[SeriesId, tuple[Restart, ...]] = field(default_factory=dict)
    """For the series that a restarted job has logged to again."""
    previous_steps: dict[SeriesId, float] = field(default_factory=dict)
    """The last steps of series that began in another copy of the run, or in a resumed run."""
    unsent_restart_ranks: list[int] = field(default_factory=list)
    """In a rank's copy, the calls of `mark_steps_replaceable` that the writer has yet to repeat."""
    _remaining_points: dict[SeriesId, RemainingPoints] = field(default_factory=dict, init=False)

    def get_series_table(self, kind: SeriesKind) -> SeriesTable:
        table: SeriesTable = getattr(self, _TABLE_FIELDS[kind])
        return table

    def set_series_table(self, kind: SeriesKind, table: SeriesTable) -> None:
        setattr(self, _TABLE_FIELDS[kind], table)

    def list_series_ids(self, kinds: Iterable[SeriesKind] = SERIES_KINDS) -> list[SeriesId]:
        return [(key, kind) for kind in kinds for key in list(self.get_series_table(kind))]

    def get_raw_points(self, key: SeriesKey, kind: SeriesKind) -> array[float]:
        """Returns a series with its superseded points."""
        return self.get_series_table(kind)[key]

    def read_points(self, key: SeriesKey, kind: SeriesKind = "metric") -> array[float]:
        """Returns a series without its superseded points. An array that it returns only grows."""
        if not (restarts := self.restarts.get((key, kind))):
            return self.get_raw_points(key, kind)
        remaining = self._remaining_points.setdefault((key, kind), RemainingPoints())
        return remaining.read_points(self.get_raw_points(key, kind), restarts)

    def get_last_steps(self, kinds: Iterable[SeriesKind] = SERIES_KINDS) -> dict[SeriesId, float]:
        return self.previous_steps | {
            series_id: self.read_points(*series_id)[-3] for series_id in self.list_series_ids(kinds)
        }

    def record_restart(self, key: SeriesKey, kept_count: int, kind: SeriesKind = "metric") -> None:
        """Makes a series' next points replace those of equal steps from index `kept_count` on."""
        restart = Restart(len(self.get_raw_points(key, kind)) // 3, kept_count)
        restarts = (*self.restarts.get((key, kind), ()), restart)
        self.restarts = self.restarts | {(key, kind): restarts}

    def mark_steps_replaceable(self, rank: int | None) -> None:
        """Makes the next points of `rank`, or of all, replace those of equal steps.

        Where the steps have decreased before, only the points from there on are replaced.
        """
        for key, kind in self.list_series_ids(LOGGED_KINDS):
            if rank in (None, key[1]):
                steps = copy_point_rows(self.read_points(key, kind))[:, 0]
                segment_starts = np.flatnonzero(steps[1:] < steps[:-1]) + 1
                self.record_restart(key, int(segment_starts.max(initial=0)), kind)

    def append_points(
        self, key: SeriesKey, points: array[float], kind: SeriesKind = "metric"
    ) -> None:
        if key in (table := self.get_series_table(kind)):
            table[key].extend(points)
        else:  # a series is never empty, since another thread may be reading it
            table[key] = points[:]


def copy_point_rows(points: array[float], start: int = 0) -> NDArray[np.float64]:
    """A row of step, time and value for each point from index `start`."""
    # A copy, since an array cannot grow while NumPy has a view of it.
    return np.frombuffer(points[3 * start :]).reshape(-1, 3)
