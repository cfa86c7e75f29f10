"""The centred moving averages of a series, at selected points."""

import numpy as np

from .series import MAX_MAGNITUDE, FloatArray, IndexArray, Series

SMOOTHING_WINDOWS = (5, 10, 20, 50, 100, 200, 500, 1000, 10_000)
"""In points. The browser gets every one, so that it needs no kernel to switch between them."""


def compute_moving_averages(series: Series, indices: IndexArray) -> FloatArray:
    """Returns a row for each of `SMOOTHING_WINDOWS`, with a column for each of `indices`.

    An average covers the finite values of the point's own segment, and is NaN at a point that is
    not finite. An even window is centred by halving its two ends.
    """
    bounds, segments = series.segment_bounds, series.get_segments(indices)
    # A rarely logged metric keeps its shape.
    windows = np.minimum(SMOOTHING_WINDOWS, max(1, np.diff(bounds).max() // 3))[:, None]
    lefts, rights = indices - windows // 2, indices + windows // 2
    firsts, lasts = (
        np.maximum(lefts, bounds[segments]),
        np.minimum(rights, bounds[segments + 1] - 1),
    )
    first_excess = ((windows % 2 == 0) & (firsts == lefts)) / 2
    last_excess = ((windows % 2 == 0) & (lasts == rights)) / 2
    # A cumulative sum would lose all precision after a spike. So the pieces between the windows'
    # edges are summed once, and each window is the sum of its pieces.
    edges, piece_bounds = np.unique(np.stack([firsts, lasts + 1], -1), return_inverse=True)

    def sum_windows(terms: FloatArray) -> FloatArray:
        pieces = np.append(np.add.reduceat(terms[: edges[-1]], edges[:-1]), 0)
        sums = np.add.reduceat(pieces, piece_bounds.ravel())[::2].reshape(firsts.shape)
        return np.asarray(sums - first_excess * terms[firsts] - last_excess * terms[lasts])

    is_finite = abs(series.values) < MAX_MAGNITUDE
    if is_finite.all():
        return np.asarray(
            sum_windows(series.values) / (lasts + 1 - firsts - first_excess - last_excess)
        )
    counts = np.where(is_finite[indices], sum_windows(is_finite.astype(float)), np.nan)
    return np.asarray(sum_windows(np.where(is_finite, series.values, 0)) / counts)
