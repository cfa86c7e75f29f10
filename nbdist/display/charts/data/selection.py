"""Selects the points that are drawn: of each bin the first, and the extremes, so no spike is lost.

A bin's first point is an *anchor*. Anchors do not depend on the values, so smoothing is sampled at
them. Most lie at multiples of a power of two, so that different lines can be read at one step.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from nbdist.tracking.downsampling import select_extremes

from .series import FloatArray, IndexArray, Positions, Series, find_segment_starts

type Axis = Literal["step", "time"]
type Mask = NDArray[np.bool_]

_MAX_ALIGNED_SEGMENTS = 4  # each has up to `bin_count` bins
_FILL_DIVISOR = 4


class Zoom(TypedDict):
    """A range of steps, or of seconds."""

    axis: Axis
    min: float
    max: float


class Selection(NamedTuple):
    """Sorted point indices, and which of them are anchors."""

    indices: IndexArray
    is_anchor: Mask


def select_points(series: Series, zoom: Zoom | None, bin_count: int) -> Selection:
    """Downsamples the points in `zoom`, and their neighbours, to which the line continues."""
    columns = series.steps, series.unix_times, series.values
    if not zoom:
        return _downsample_columns(*columns, series.segment_bounds[:-1], bin_count)
    indices = _find_visible_points(series, zoom)
    steps, times, values = (column[indices] for column in columns)
    segment_starts = np.append(0, find_segment_starts(steps))
    selected, is_anchor = _downsample_columns(steps, times, values, segment_starts, bin_count)
    return Selection(indices[selected], is_anchor)


def select_shared_positions(
    all_series: Sequence[Series], zoom: Zoom | None, bin_count: int
) -> tuple[Positions, Mask]:
    """Returns a bounded, sorted subset of the positions that any series keeps, and its anchors."""
    if zoom and zoom["axis"] == "time":
        zoom = _convert_to_step_zoom(all_series, zoom)
    pairs = [(series, select_points(series, zoom, bin_count).indices) for series in all_series]
    by_series = [series.get_positions(indices) for series, indices in pairs]
    merged = Positions(*map(np.concatenate, zip(*by_series, strict=True)))
    order = np.lexsort(merged[::-1])
    merged = merged.select_indices(order)
    is_first = np.ones(len(order), bool)
    is_first[1:] = np.any([column[1:] != column[:-1] for column in merged], axis=0)
    unique = merged.select_indices(first_indices := np.flatnonzero(is_first))
    if len(first_indices) <= 2 * bin_count:
        return unique, np.ones(len(first_indices), bool)
    segment_starts = np.flatnonzero(np.diff(unique.segments, prepend=-1))
    anchors = _find_anchors(unique.steps, unique.steps, segment_starts, bin_count // 2)
    # The extreme values define the band. The extreme changes define the mean's own variation,
    # also where they occur on a rank in the middle of the band.
    values = [series.read_finite_values(indices) for series, indices in pairs]
    changes = [np.diff(column, prepend=column[:1]) for column in values]
    extremes = [
        select_extremes(np.concatenate(columns)[order], first_indices[anchors])
        for columns in (values, changes)
    ]
    selected = np.unique((np.cumsum(is_first) - 1)[np.concatenate(extremes)])
    return unique.select_indices(selected), _mark_anchors(selected, anchors)


def _find_visible_points(series: Series, zoom: Zoom) -> IndexArray:
    x = series.steps if zoom["axis"] == "step" else series.unix_times - series.time_origin
    is_before_end, is_after_start = x <= zoom["max"], x >= zoom["min"]
    is_visible, overlaps = is_before_end & is_after_start, is_before_end[:-1] & is_after_start[1:]
    is_visible[1:] |= overlaps
    is_visible[:-1] |= overlaps
    return np.flatnonzero(is_visible)


def _convert_to_step_zoom(all_series: Sequence[Series], zoom: Zoom) -> Zoom:
    """Returns the steps that any of the series passed during `zoom`."""
    steps = np.concatenate([item.steps[_find_visible_points(item, zoom)] for item in all_series])
    return Zoom(axis="step", min=steps.min(initial=np.inf), max=steps.max(initial=-np.inf))


def _downsample_columns(
    steps: FloatArray, times: FloatArray, values: FloatArray, starts: IndexArray, bin_count: int
) -> Selection:
    if len(steps) <= 2 * bin_count:
        return Selection(np.arange(len(steps)), np.ones(len(steps), bool))
    anchors = _find_anchors(steps, times, starts, bin_count)
    indices = select_extremes(values, anchors)
    return Selection(indices, _mark_anchors(indices, anchors))


def _mark_anchors(indices: IndexArray, anchors: IndexArray) -> Mask:
    is_anchor = np.zeros(len(indices), bool)
    is_anchor[indices.searchsorted(anchors)] = True
    return is_anchor


def _find_anchors(
    steps: FloatArray, times: FloatArray, segment_starts: IndexArray, bin_count: int
) -> IndexArray:
    """Returns the bins' starts. The last point is a bin of its own."""
    count = len(steps)
    parts = [np.array([0, count - 1])]
    if len(segment_starts) <= bin_count:
        parts += [segment_starts, segment_starts[1:] - 1]
    if len(segment_starts) <= _MAX_ALIGNED_SEGMENTS:
        for start, segment in zip(segment_starts, np.split(steps, segment_starts[1:]), strict=True):
            width = 2.0 ** math.frexp((segment[-1] - segment[0]) / bin_count)[1]
            multiples = np.arange(segment[0] // width + 1, segment[-1] // width + 1) * width
            parts.append(start + segment.searchsorted(multiples))
    anchors = np.unique(np.concatenate(parts))
    # Intervals of points or of time without an anchor get one, so that dense and slow parts of the
    # series keep their shape.
    fractions = np.linspace(0, 1, bin_count // _FILL_DIVISOR + 2)
    time_edges = times.searchsorted(times[0] + fractions * (times[-1] - times[0]))
    for edges in (fractions * count).astype(np.intp), np.sort(time_edges):
        edges = np.minimum(edges, count - 1)
        anchors = np.union1d(anchors, edges[:-1][np.diff(anchors.searchsorted(edges)) == 0])
    return anchors
