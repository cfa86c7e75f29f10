"""Reduces a series to the value at which it ended."""

from array import array

import numpy as np

from nbdist.tracking.series import copy_point_rows
from nbdist.tracking.summaries import compute_mean

from .series import STEP_COLUMN, VALUE_COLUMN, find_segment_starts

_TAIL_DIVISOR = 10
_MAX_TAIL_POINTS = 100
FINAL_VALUE_DESCRIPTION = (
    f"A noisy metric's final value is the mean of the last {1 / _TAIL_DIVISOR:.0%} of its points, "
    f"at most {_MAX_TAIL_POINTS}."
)


def compute_final_value(points: array[float]) -> float:
    """Returns the mean of the finite values in the tail of the last segment.

    The last value is returned instead if it is not finite, or if the tail is strictly monotonic:
    a counter or a schedule has no noise to remove.
    """
    start = max(0, len(points) // 3 - _TAIL_DIVISOR * _MAX_TAIL_POINTS)
    rows = copy_point_rows(points, start)
    segment_length = len(rows) - int(find_segment_starts(rows[:, STEP_COLUMN]).max(initial=0))
    tail = rows[-max(1, segment_length // _TAIL_DIVISOR) :, VALUE_COLUMN]
    finite = tail[np.isfinite(tail)]
    is_monotonic = (finite[1:] > finite[:-1]).all() or (finite[1:] < finite[:-1]).all()
    if is_monotonic or not np.isfinite(tail[-1]):
        return float(tail[-1])
    return compute_mean(finite.tolist())
