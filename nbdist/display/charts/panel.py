"""One metric's axes, with its curves and a legend of their latest values."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.ticker import (
    EngFormatter,
    LogFormatterSciNotation,
    LogLocator,
    MaxNLocator,
    NullLocator,
    ScalarFormatter,
)
from matplotlib.transforms import ScaledTranslation

from ..formatting import abbreviate_names, format_numbers
from .data.colors import TEXT_COLOR
from .data.curves import Curve, find_drawable_points, find_off_scale_points
from .data.series import MAX_MAGNITUDE, FloatArray

type AxisLimits = tuple[float, float]

_POINTS_PER_INCH = 72
LEGEND_ROW_INCHES = 0.17
_LEGEND_PADDING_INCHES = 0.07
_LEGEND_CHARACTER_INCHES = 0.068
_LEGEND_VALUE_CHARACTERS = 11
_MIN_LEGEND_LABEL_CHARACTERS = 16
_MAX_LEGEND_ENTRIES = 24  # more would exceed the plot's height; the table names every run
_OFF_SCALE_MARKERS = {"nan": ("x", 0.97), "above": ("^", 0.97), "below": ("v", 0.03)}
"""The marker, and its height as a fraction of the panel's."""
_TICK_STEPS = [1, 2, 5, 10]
_MIN_RELATIVE_RANGE_WITHOUT_OFFSET = 3e-6
_MARKER_THRESHOLD_POINTS = 30  # a shorter curve has a marker on every point
_CJK_FONTS = sorted(
    {font.name for font in font_manager.fontManager.ttflist if "Sans CJK" in font.name}
)
LITERAL_TEXT_STYLE: dict[str, Any] = {
    "parse_math": False,
    "usetex": False,
    "family": ["sans-serif", *_CJK_FONTS],
}
"""For user-supplied names, which may contain `$` or CJK characters."""


class LegendLayout(NamedTuple):
    """The text of each labelled curve, and the grid that holds the texts."""

    texts: list[str]
    row_count: int
    column_count: int


def layout_legend(curves: Sequence[Curve], width_inches: float) -> LegendLayout:
    curves = [curve for curve in curves if curve.label]
    if len(curves) > _MAX_LEGEND_ENTRIES:
        return LegendLayout([], 0, 1)
    values = format_numbers([curve.latest_value for curve in curves])
    value_length = max([_LEGEND_VALUE_CHARACTERS, *(len(value) + 3 for value in values)])
    row_length = int(width_inches / _LEGEND_CHARACTER_INCHES)
    labels = abbreviate_names(
        [curve.label for curve in curves],
        max(row_length - value_length, _MIN_LEGEND_LABEL_CHARACTERS),
    )
    column_count = max(1, row_length // (max(map(len, labels), default=0) + value_length))
    texts = [f"{label}: {value}" for label, value in zip(labels, values, strict=True)]
    return LegendLayout(texts, math.ceil(len(texts) / column_count), column_count)


class Panel:
    """Draws one metric's curves on `axes`, below its title and `legend_row_count` legend rows."""

    def __init__(self, axes: Axes, title: str, width_inches: float, legend_row_count: int) -> None:
        self.axes = axes
        self._width_inches = width_inches
        self._legend_row_count = legend_row_count
        self._log_scale = False
        axes.set_title(
            title,
            loc="left",
            y=1,
            pad=_POINTS_PER_INCH * (legend_row_count * LEGEND_ROW_INCHES + _LEGEND_PADDING_INCHES),
            size=10.5,
            weight="bold",
            color=TEXT_COLOR,
            **LITERAL_TEXT_STYLE,
        )
        axes.set(facecolor="none", axisbelow=True, autoscale_on=False)
        axes.spines[:].set_visible(False)
        axes.grid(color=TEXT_COLOR, alpha=0.2, linewidth=0.6)
        axes.tick_params(which="both", length=0, labelsize=8, labelcolor=TEXT_COLOR)
        axes.xaxis.get_offset_text().set(size=8, color=TEXT_COLOR)
        axes.yaxis.get_offset_text().set(size=8, color=TEXT_COLOR, ha="right")

    def set_scales(self, x_label: str, log_scale: bool) -> None:
        axes, self._log_scale = self.axes, log_scale
        axes.set_xlabel(x_label, size=8, color=TEXT_COLOR, labelpad=2)
        # A fixed position, because automatic placement lays out all the ticks a second time.
        axes.xaxis.set_label_coords(0.5, -0.125)
        axes.xaxis.set_major_locator(
            MaxNLocator(7, integer=x_label == "step", steps=_TICK_STEPS, min_n_ticks=1)
        )
        if log_scale:
            axes.set_yscale("log", nonpositive="clip")  # a band then extends to the bottom edge
        else:
            axes.yaxis.set_major_locator(MaxNLocator(6, steps=_TICK_STEPS))

    def draw_curves(self, curves: Sequence[Curve]) -> None:
        for curve in curves:
            self._draw_curve(curve)
        self._draw_legend(curves)
        self._fit_limits(curves)

    def _draw_curve(self, curve: Curve) -> None:
        x, is_drawable = curve.x, find_drawable_points(curve.y, self._log_scale)
        # A point with no drawable neighbour is on no line segment, so it needs a marker.
        padded_mask = np.pad(is_drawable, 1)
        has_marker = ~(padded_mask[:-2] | padded_mask[2:]) | (len(x) < _MARKER_THRESHOLD_POINTS)
        has_marker[-1] = True
        line = Line2D(
            x, np.where(is_drawable, curve.y, np.nan), color=curve.color, lw=1.15, alpha=0.8
        )
        if curve.label:
            line.set(marker="o", markevery=has_marker, markersize=4, markeredgewidth=0)
        else:
            line.set(alpha=0.18, linewidth=0.8, zorder=1.5)
        self.axes.add_artist(line)
        if curve.band:
            polygons = _build_band_polygons(x, *curve.band)
            band = PolyCollection(polygons, facecolor=curve.color, alpha=0.2, lw=0)
            self.axes.add_artist(band)
        self._draw_off_scale_markers(curve)

    def _draw_off_scale_markers(self, curve: Curve) -> None:
        """Points that have no y coordinate are marked at the top or bottom edge."""
        for kind, x in find_off_scale_points(curve, self._log_scale).items():
            marker, height_fraction = _OFF_SCALE_MARKERS[kind]
            heights = np.full(len(x), height_fraction)
            markers = Line2D(x, heights, color=curve.color, marker=marker, ms=4.5, ls="")
            markers.set_transform(self.axes.get_xaxis_transform())
            self.axes.add_artist(markers)

    def _draw_legend(self, curves: Sequence[Curve]) -> None:
        texts, _, column_count = layout_legend(curves, self._width_inches)
        colors = [curve.color for curve in curves if curve.label]
        for index, text in enumerate(texts):
            row, column = divmod(index, column_count)
            rows_below = self._legend_row_count - row - 1
            offset_inches = rows_below * LEGEND_ROW_INCHES + _LEGEND_PADDING_INCHES
            offset = ScaledTranslation(0, offset_inches, self.axes.figure.dpi_scale_trans)
            entry = Text(column / column_count, 1, text, size=8.5, **LITERAL_TEXT_STYLE)
            entry.set(color=colors[index], transform=self.axes.transAxes + offset, clip_on=False)
            self.axes.add_artist(entry)

    def _fit_limits(self, curves: Sequence[Curve]) -> None:
        x = np.concatenate([[], *(curve.x for curve in curves)])
        y = np.concatenate(
            [[], *(values for curve in curves for values in (curve.y, *(curve.band or ())))]
        )
        y = y[find_drawable_points(y, self._log_scale)]
        if self._log_scale:
            y = np.log10(y)
        x_limits, y_limits = _compute_limits(x, 0.02), _compute_limits(y, 0.06)
        low, high = x_limits
        # In a narrow range, labels such as 1.2k would not distinguish the ticks.
        uses_prefix = 1000 < high < 100 * (high - low)
        formatter = EngFormatter(sep="") if uses_prefix else ScalarFormatter()
        self.axes.xaxis.set_major_formatter(formatter)
        self.axes.set(xlim=x_limits, ylim=np.power(10, y_limits) if self._log_scale else y_limits)
        # An offset is hard to read, so it is used only where whole values would not fit.
        bottom, top = self.axes.get_ylim()
        uses_offset = top - bottom < _MIN_RELATIVE_RANGE_WITHOUT_OFFSET * abs(top)
        self.axes.yaxis.set_major_formatter(ScalarFormatter(useOffset=uses_offset))
        if self._log_scale:
            self._set_log_ticks(decade_count=y_limits[1] - y_limits[0])

    def _set_log_ticks(self, decade_count: float) -> None:
        self.axes.yaxis.set_minor_locator(NullLocator())
        if decade_count < 1:  # ticks at powers of ten alone would be too few
            self.axes.yaxis.set_major_locator(MaxNLocator(6, steps=_TICK_STEPS))
        elif decade_count < 2:
            self.axes.yaxis.set_major_locator(LogLocator(subs=[1, 2, 5]))
            self.axes.yaxis.set_major_formatter("{x:g}")
        else:
            self.axes.yaxis.set_major_formatter(LogFormatterSciNotation())


def _build_band_polygons(x: FloatArray, low: FloatArray, high: FloatArray) -> list[FloatArray]:
    """Returns a polygon for each interval between the NaNs of `low`."""
    intervals = np.flatnonzero(np.diff(~np.isnan(low), prepend=False, append=False)).reshape(-1, 2)
    lower, upper = np.column_stack([x, low]), np.column_stack([x, high])
    return [np.concatenate([lower[start:end], upper[start:end][::-1]]) for start, end in intervals]


def _compute_limits(values: FloatArray, margin: float) -> AxisLimits:
    """`margin` is a fraction of the range of `values`."""
    low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 1.0)
    extent = high - low if high - low > 1e-12 * abs(high) + 1 / MAX_MAGNITUDE else abs(high) or 1
    return low - margin * extent, high + margin * extent
