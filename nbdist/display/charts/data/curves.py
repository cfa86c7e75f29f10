"""Converts lines to the curves of a figure, which has one smoothing window and one x axis."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from . import lines
from .selection import Axis
from .series import MAX_MAGNITUDE, FloatArray, IndexArray
from .smoothing import SMOOTHING_WINDOWS
from .specs import PanelSpec

type OffScaleKind = Literal["nan", "above", "below"]

_MIN_BIN_COUNT = 40
_BINS_PER_PANEL = 4000  # rasterising noisy lines takes most of a figure's time


@dataclass
class Curve:
    """One line of a figure. A NaN in `y` or `band` is a gap."""

    label: str
    """Empty for a faint background curve, which has no legend entry."""
    color: str
    x: FloatArray
    y: FloatArray
    latest_value: float
    """The value for the legend: the last one logged, or the ranks' mean of those."""
    flags: IndexArray
    """Which values that are not finite were logged at each `x`, as in `Line.flags`."""
    band: tuple[FloatArray, FloatArray] | None = None
    """The minimum and maximum over the ranks at each `x`."""


def build_curves(panel: PanelSpec, smoothing: int = 1, axis: Axis = "step") -> list[Curve]:
    """With a `smoothing` window, raw curves lie behind smoothed ones, and keep band and markers."""
    raw_curves, smoothed_curves = [], []
    bin_count = min(
        lines.BIN_COUNT, max(_MIN_BIN_COUNT, _BINS_PER_PANEL // (len(panel.lines) or 1))
    )
    for spec in panel.lines:
        line = lines.build_line(spec, bin_count=bin_count)
        latest_value = lines.compute_latest_value(spec)
        x = line.times if axis == "time" else line.steps
        segments = np.cumsum(line.flags & lines.SEGMENT_START)
        curve_x, y, *band = _insert_gaps(segments, x, line.values, *line.band)
        flags = np.insert(line.flags, np.flatnonzero(np.diff(segments)) + 1, 0)
        band_pair = (band[0], band[1]) if band else None
        raw_curves.append(Curve(spec.label, spec.color, curve_x, y, latest_value, flags, band_pair))
        if smoothing > 1:
            is_anchor = line.flags & lines.ANCHOR > 0
            averages = line.smoothed[SMOOTHING_WINDOWS.index(smoothing)]
            curve_x, y = _insert_gaps(segments[is_anchor], x[is_anchor], averages)
            flags = np.zeros(len(y), np.intp)
            smoothed_curves.append(Curve(spec.label, spec.color, curve_x, y, latest_value, flags))
            raw_curves[-1] = replace(raw_curves[-1], label="")
    return raw_curves + smoothed_curves


def find_drawable_points(y: FloatArray, log_scale: bool) -> NDArray[np.bool_]:
    """Returns a mask of the values that have a coordinate on the y axis."""
    return (y < MAX_MAGNITUDE) & (y > (1 / MAX_MAGNITUDE if log_scale else -MAX_MAGNITUDE))


def find_off_scale_points(curve: Curve, log_scale: bool) -> dict[OffScaleKind, FloatArray]:
    """Returns the x of the points that have no coordinate on the y axis, by kind."""
    lowest = curve.band[0] if curve.band else curve.y
    masks: dict[OffScaleKind, NDArray[np.bool_]] = {
        "nan": curve.flags & lines.NAN > 0,
        "above": curve.flags & lines.POSITIVE_INFINITY > 0,
        "below": (curve.flags & lines.NEGATIVE_INFINITY > 0)
        | (log_scale & (lowest <= 1 / MAX_MAGNITUDE)),
    }
    return {kind: curve.x[mask] for kind, mask in masks.items() if mask.any()}


def _insert_gaps(segments: IndexArray, x: FloatArray, *columns: FloatArray) -> list[FloatArray]:
    """Inserts a point whose value in all `columns` is NaN wherever `segments` changes."""
    indices = np.flatnonzero(np.diff(segments)) + 1
    return [np.insert(x, indices, x[indices]), *(np.insert(y, indices, np.nan) for y in columns)]
