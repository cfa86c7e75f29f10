"""Which points of a series remain after a restarted job has logged some steps again."""

import threading
from array import array
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

_update_lock = threading.RLock()


class Restart(NamedTuple):
    """From one point of a series to the next `Restart`, points replace those of the same steps."""

    point_count: int
    """The number of points before it, superseded ones included."""
    kept_count: int
    """How many of the points that remained by then are final, and so are never replaced."""


class RemainingPoints:
    """Follows a growing series, without its superseded points.

    If a step occurs several times, its occurrences are replaced in order.
    """

    def __init__(self) -> None:
        self._points = array("d")
        self._point_count = self._restart_count = 0
        self._indices_by_step: dict[float, deque[int]] = {}
        """Of the points that may still be replaced."""

    def read_points(self, series: array[float], restarts: Sequence[Restart]) -> array[float]:
        """Returns the array of the previous call, extended, unless a point has been replaced."""
        with _update_lock:
            for restart in restarts[self._restart_count :]:
                if 3 * restart.point_count > len(series):
                    break
                self._add_points(series[3 * self._point_count : 3 * restart.point_count])
                self._restart_count += 1
                self._indices_by_step = {}
                kept_count = restart.kept_count
                for index, step in enumerate(self._points[3 * kept_count :: 3], kept_count):
                    self._indices_by_step.setdefault(step, deque()).append(index)
            self._add_points(series[3 * self._point_count :])
            return self._points

    def _add_points(self, new_points: array[float]) -> None:
        self._point_count += len(new_points) // 3
        points, offset = self._points, 0
        while self._indices_by_step and offset < len(new_points):
            point, offset = new_points[offset : offset + 3], offset + 3
            if not (indices := self._indices_by_step.get(point[0])):
                points.extend(point)
                continue
            if points is self._points:  # a copy, since readers assume that an array only grows
                points = points[:]
            index = indices.popleft()
            points[3 * index : 3 * index + 3] = point
            if not indices:
                del self._indices_by_step[point[0]]
        points.extend(new_points[offset:])
        self._points = points
