"""Computes a line's drawn points, which the browser and matplotlib share."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from nbdist.tracking.series import copy_point_rows
from nbdist.tracking.summaries import compute_mean

from .selection import Mask, Zoom, select_points, select_shared_positions
from .series import MAX_MAGNITUDE, FloatArray, IndexArray, Series
from .smoothing import SMOOTHING_WINDOWS, compute_moving_averages
from .specs import LineSpec

BIN_COUNT = 300
# The bits of `Line.flags`, as in frontend/src/panels/frames.ts. For a mean, the first three tell
# what any of its ranks logged at that point.
NAN, POSITIVE_INFINITY, NEGATIVE_INFINITY, SEGMENT_START, ANCHOR = (1 << bit for bit in range(5))


class Line(NamedTuple):
    """Downsampled points. Downsampling only selects positions: the values come from all points."""

    steps: FloatArray
    times: FloatArray
    flags: IndexArray
    values: FloatArray
    """NaN where there is no finite value."""
    band: Sequence[FloatArray]
    """For a mean, the minimum and the maximum at each point. Otherwise empty."""
    smoothed: FloatArray
    """A row for each of `SMOOTHING_WINDOWS`, and a column for each anchor."""


def build_line(
    spec: LineSpec,
    zoom: Zoom | None = None,
    bin_count: int = BIN_COUNT,
    point_range: slice | None = None,
) -> Line:
    """With `point_range`, only those points of each series are read, and none is smoothed."""
    series_by_run = [
        [
            Series(copy_point_rows(points[point_range] if point_range else points), run.time_origin)
            for points in run.series
        ]
        for run in spec.runs
    ]
    match series_by_run:
        case [[series]]:
            return _build_single_line(series, zoom, bin_count, not point_range)
        case _:
            return _build_mean_line(series_by_run, zoom, bin_count, not point_range)


def compute_latest_value(spec: LineSpec) -> float:
    """Returns the last value logged, or the mean of those."""
    return compute_mean([compute_mean([points[-1] for points in run.series]) for run in spec.runs])


def _build_single_line(
    series: Series, zoom: Zoom | None, bin_count: int, is_smoothed: bool
) -> Line:
    indices, is_anchor = select_points(series, zoom, bin_count)
    flags = _flag_structure(series.get_segments(indices), is_anchor)
    flags |= _flag_non_finite(series.values[indices])
    smoothed = np.empty((len(SMOOTHING_WINDOWS), 0))
    if is_smoothed and len(indices):
        smoothed = compute_moving_averages(series, indices[is_anchor])
    values = series.read_finite_values(indices)
    return Line(series.steps[indices], series.read_times(indices), flags, values, (), smoothed)


def _build_mean_line(
    series_by_run: Sequence[Sequence[Series]], zoom: Zoom | None, bin_count: int, is_smoothed: bool
) -> Line:
    all_series = list(chain(*series_by_run))
    positions, is_anchor = select_shared_positions(all_series, zoom, bin_count)
    anchors = positions.select_indices(np.flatnonzero(is_anchor))
    flags = _flag_structure(positions.segments, is_anchor)
    # The band is over the runs or, for one run, over its ranks.
    members = series_by_run if len(series_by_run) > 1 else [[series] for series in all_series]
    times, values, smoothed = [], [], []
    for member in members:
        locations = [(series, series.locate_positions(positions)) for series in member]
        for series, (indices, fractions) in locations:
            flags |= _flag_non_finite(series.values[indices]) * (fractions == 0)
        times += [location.sample_points(series.read_times) for series, location in locations]
        values.append(
            _average_finite([at.sample_points(item.read_finite_values) for item, at in locations])
        )
        if is_smoothed and len(flags):
            averages = [
                item.locate_positions(anchors).sample_points(partial(compute_moving_averages, item))
                for item in member
            ]
            smoothed.append(_average_finite(averages))
    return Line(
        positions.steps,
        np.fmax.accumulate(_average_finite(times)),  # a mean may decrease where a slow run ends
        flags,
        _average_finite(values),
        (np.fmin.reduce(values), np.fmax.reduce(values)),
        _average_finite(smoothed) if smoothed else np.empty((len(SMOOTHING_WINDOWS), 0)),
    )


def _average_finite(arrays: Sequence[FloatArray]) -> FloatArray:
    if len(arrays) == 1:
        return arrays[0]
    stacked = np.array(arrays)
    with np.errstate(invalid="ignore"):
        return np.asarray(np.nansum(stacked, axis=0) / np.isfinite(stacked).sum(axis=0))


def _flag_structure(segments: IndexArray, is_anchor: Mask) -> IndexArray:
    flags = is_anchor * ANCHOR
    flags[1:] |= (segments[1:] != segments[:-1]) * SEGMENT_START
    return flags


def _flag_non_finite(values: FloatArray) -> IndexArray:
    flags: IndexArray = np.isnan(values) * NAN | (values >= MAX_MAGNITUDE) * POSITIVE_INFINITY
    return flags | (values <= -MAX_MAGNITUDE) * NEGATIVE_INFINITY
