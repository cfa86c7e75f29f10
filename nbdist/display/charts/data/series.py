"""A snapshot of one rank's points for one metric, indexed for comparing ranks.

A *segment* is a maximal sequence of points in which the step does not decrease. Another begins
where, for example, a loop is run again from step 0. Lines and smoothing do not cross segments.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbdist.tracking.downsampling import Rows

type FloatArray = NDArray[np.float64]
type IndexArray = NDArray[np.intp]

MAX_MAGNITUDE = 1e150  # larger values count as infinite, since a sum or an axis would overflow
STEP_COLUMN, TIME_COLUMN, VALUE_COLUMN = range(3)


class Positions(NamedTuple):
    """Identifies points across ranks: those with equal positions are averaged."""

    segments: IndexArray
    steps: FloatArray
    occurrences: IndexArray
    """The number of earlier points with the same segment and step."""

    def select_indices(self, indices: IndexArray) -> Positions:
        return Positions(self.segments[indices], self.steps[indices], self.occurrences[indices])


class Locations(NamedTuple):
    """Where positions lie in one series."""

    indices: IndexArray
    """The point at each position, or the one before it."""
    fractions: FloatArray
    """0 at a point, the relative distance to the next one between two, and NaN elsewhere."""

    def sample_points(self, read_points: Callable[[IndexArray], FloatArray]) -> FloatArray:
        """Interpolates what `read_points` returns for point indices, along its last axis."""
        samples = read_points(self.indices)
        if (is_between := self.fractions > 0).any():
            changes = read_points(self.indices[is_between] + 1) - samples[..., is_between]
            samples[..., is_between] += changes * self.fractions[is_between]
        samples[..., np.isnan(self.fractions)] = np.nan
        return samples


def find_segment_starts(steps: FloatArray) -> IndexArray:
    """Returns the indices at which `steps` decreases."""
    return (steps[1:] < steps[:-1]).nonzero()[0] + 1


class Series:
    """At least one point, as `rows` of step, time and value. Times count from `time_origin`."""

    def __init__(self, rows: Rows, time_origin: float = 0) -> None:
        self.steps, self.unix_times, self.values = rows.T
        self.time_origin = time_origin
        self.segment_bounds = np.concatenate([[0], find_segment_starts(self.steps), [len(rows)]])
        """The start of each segment, and the end of the last."""

    def read_times(self, indices: IndexArray) -> FloatArray:
        return np.asarray(self.unix_times[indices] - self.time_origin)

    def read_finite_values(self, indices: IndexArray) -> FloatArray:
        """Returns NaN for each value whose magnitude is at least `MAX_MAGNITUDE`."""
        values: FloatArray = self.values[indices]
        return np.where(abs(values) < MAX_MAGNITUDE, values, np.nan)

    def get_segments(self, indices: IndexArray) -> IndexArray:
        """Returns the number of the segment that contains each point."""
        return self.segment_bounds[1:].searchsorted(indices, side="right")

    def get_positions(self, indices: IndexArray) -> Positions:
        segments, steps = self.get_segments(indices), self.steps[indices]
        occurrences = np.zeros_like(indices)
        is_repeated = (indices > 0) & (self.steps[indices - 1] == steps)
        if is_repeated.any():
            first_indices, _, _ = self._search_segments(segments[is_repeated], steps[is_repeated])
            occurrences[is_repeated] = indices[is_repeated] - first_indices
        return Positions(segments, steps, occurrences)

    def locate_positions(self, positions: Positions) -> Locations:
        """A step that was not logged lies between its neighbours in the same segment, if any."""
        next_indices, starts, ends = self._search_segments(positions.segments, positions.steps)
        last_index = len(self.steps) - 1
        indices = np.minimum(next_indices + positions.occurrences, last_index)
        is_logged = next_indices + positions.occurrences < ends
        is_logged &= self.steps[indices] == positions.steps
        fractions = np.where(is_logged, 0.0, np.nan)
        if not is_logged.all():
            is_between = (starts < next_indices) & (next_indices < ends)
            is_between &= self.steps[np.minimum(next_indices, last_index)] != positions.steps
            indices[is_between] = next_indices[is_between] - 1
            left, right = self.steps[indices[is_between] + [[0], [1]]]
            fractions[is_between] = (positions.steps[is_between] - left) / (right - left)
        return Locations(indices, fractions)

    def _search_segments(
        self, segments: IndexArray, steps: FloatArray
    ) -> tuple[IndexArray, IndexArray, IndexArray]:
        """Returns each step's left insertion index in its segment, and the segment's bounds."""
        starts = self.segment_bounds.take(segments, mode="clip")
        ends = self.segment_bounds.take(segments + 1, mode="clip")
        if len(self.segment_bounds) == 2:
            return np.maximum(self.steps.searchsorted(steps), starts), starts, ends
        low, high = starts, ends
        while (is_active := low < high).any():
            middle = (low + high) // 2
            is_below = is_active & (self.steps[np.minimum(middle, len(self.steps) - 1)] < steps)
            low, high = np.where(is_below, middle + 1, low), np.where(is_below, high, middle)
        return low, starts, ends
