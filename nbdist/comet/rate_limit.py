"""Keeps an experiment under the 12,000 metrics a minute at which Comet's service throttles."""

import time

from nbdist.tracking.downsampling import Rows, downsample_rows
from nbdist.tracking.series import SeriesKey

# At most 11,000 points in any minute, which leaves room for other calls.
_BURST_POINTS, _POINTS_PER_SECOND = 5_000, 100


class RateLimiter:
    """A token bucket with a token for each point. It downsamples series that exceed it."""

    def __init__(self) -> None:
        self.dropped_point_count = 0
        self._tokens = float(_BURST_POINTS)
        self._refill_time = time.monotonic()
        self._unsent_last_points: dict[SeriesKey, Rows] = {}

    def select_points(self, points: dict[SeriesKey, Rows]) -> dict[SeriesKey, Rows]:
        """The points to send now. Short series leave their unused tokens to long ones."""
        now = time.monotonic()
        refill = (now - self._refill_time) * _POINTS_PER_SECOND
        self._tokens, self._refill_time = min(_BURST_POINTS, self._tokens + refill), now
        if self._tokens <= 0:  # each series takes a minimum, so very many of them overdraw it
            self._unsent_last_points |= {key: rows[-1:].copy() for key, rows in points.items()}
            self.dropped_point_count += sum(map(len, points.values()))
            return {}
        selected = {}
        for index, key in enumerate(sorted(points, key=lambda key: len(points[key]))):
            selected[key] = downsample_rows(points[key], int(self._tokens) // (len(points) - index))
            self._tokens -= len(selected[key])
            self.dropped_point_count += len(points[key]) - len(selected[key])
            self._unsent_last_points.pop(key, None)
        return selected

    def select_last_points(self) -> dict[SeriesKey, Rows]:
        """At the end of a run: the last point of each series for which that was dropped."""
        self.dropped_point_count -= len(self._unsent_last_points)
        return self._unsent_last_points
