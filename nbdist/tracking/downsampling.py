"""Downsamples a long series by keeping each bin's extremes, so that no spike is lost."""

import numpy as np
from numpy.typing import NDArray

type Rows = NDArray[np.float64]
"""Of shape (n, 3): step, time and value."""
_POINTS_PER_BIN = 4


def downsample_rows(rows: Rows, limit: int) -> Rows:
    """At most `limit` of the rows, but at least the points of one bin."""
    if len(rows) <= limit:
        return rows
    bin_count = max(1, (limit - 1) // _POINTS_PER_BIN)
    return rows[select_extremes(rows[:, 2], np.arange(0, len(rows), -(-len(rows) // bin_count)))]


def select_extremes(values: NDArray[np.float64], bin_starts: NDArray[np.intp]) -> NDArray[np.intp]:
    """The last index, and of each bin the first, lowest, highest and first that is not finite."""
    values, counts = values.copy(), np.concatenate([bin_starts[1:], [len(values)]]) - bin_starts
    is_non_finite = ~np.isfinite(values)
    values[is_non_finite] = np.nan
    is_lowest = values == np.fmin.reduceat(values, bin_starts).repeat(counts)
    is_highest = values == np.fmax.reduceat(values, bin_starts).repeat(counts)
    is_selected = np.zeros(len(values), bool)
    is_selected[bin_starts] = is_selected[-1] = True
    for is_candidate in is_lowest, is_highest, is_non_finite:
        if len(candidates := is_candidate.nonzero()[0]):
            first_indices = candidates.searchsorted(bin_starts)
            is_selected[candidates[first_indices[first_indices < len(candidates)]]] = True
    return is_selected.nonzero()[0]
