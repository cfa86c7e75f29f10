"""Encodes panels for the browser, where frontend/src/panels/frames.ts decodes them.

A frame is an *overview* of all points, the *detail* of a zoomed range, or the *tail* that has been
logged since the previous frame. Its data is float64: for each line the columns of its points, and
then a column for each smoothing window.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...formatting import format_megabytes, format_numbers
from .lines import Line, build_line, compute_latest_value
from .selection import Zoom
from .smoothing import SMOOTHING_WINDOWS
from .specs import LineSpec, PanelSpec

_MIN_BIN_COUNT, _MAX_BIN_COUNT = 200, 500
_BINS_PER_FRAME = 20_000
_MIN_TAIL_BIN_COUNT = 4

type _PanelLines = tuple[PanelSpec, Sequence[tuple[LineSpec, Line]]]


class Frame(NamedTuple):
    """`header` is JSON, and gives the layout of `data`."""

    header: dict[str, Any]
    data: bytes


def encode_frame(
    panels: Sequence[PanelSpec], zoom: Zoom | None = None, bin_count: int | None = None
) -> Frame:
    """Returns the overview, or the detail of `zoom`. By default, more lines get fewer bins."""
    line_count = sum(len(panel.lines) for panel in panels) or 1
    bin_count = bin_count or max(_MIN_BIN_COUNT, min(_MAX_BIN_COUNT, _BINS_PER_FRAME // line_count))
    contents = [
        (panel, [(spec, build_line(spec, zoom, bin_count)) for spec in panel.lines])
        for panel in panels
        if not (zoom and zoom["axis"] == "step" and panel.is_system)
    ]
    return pack_frame("detail" if zoom else "overview", contents, zoom)


class TailEncoder:
    """Encodes what is appended to the series of `panels`, at a cost that depends only on that."""

    def __init__(self, panels: Sequence[PanelSpec]) -> None:
        self.needs_overview = False
        """Whether a mean's ranks have logged different steps, so that it needs earlier points."""
        self._panels = panels
        self._sent_lengths = {
            id(spec): max(len(points) for run in spec.runs for points in run.series)
            for panel in panels
            for spec in panel.lines
        }

    def encode_tail(self) -> Frame | None:
        """Returns None if no line has new points."""
        contents = []
        for panel in self._panels:
            if lines := [(spec, line) for spec in panel.lines if (line := self._build_tail(spec))]:
                contents.append((panel, lines))
        return pack_frame("tail", contents) if contents else None

    def _build_tail(self, spec: LineSpec) -> Line | None:
        all_points = [points for run in spec.runs for points in run.series]
        start, end = self._sent_lengths[id(spec)], min(map(len, all_points))
        if end <= start:
            return None
        if len({points[end - 3] for points in all_points}) > 1:
            self.needs_overview = True
            return None
        self._sent_lengths[id(spec)] = end
        # A long tail is drawn as densely as an overview.
        bin_count = max(_MIN_TAIL_BIN_COUNT, _MAX_BIN_COUNT * (end - start) // end)
        # The last point that was sent tells whether a segment starts. The browser skips it.
        return build_line(spec, None, bin_count, slice(start - 3, end))


def _format_values(values: Sequence[float], unit: str) -> list[str]:
    if unit == "bytes":
        return [format_megabytes(round(value)) for value in values]
    return [f"{value:.0f}{unit}" for value in values] if unit else format_numbers(values)


def pack_frame(kind: str, contents: Iterable[_PanelLines], zoom: Zoom | None = None) -> Frame:
    """Encodes lines that have been built."""
    panel_headers, columns = [], [np.empty(0)]
    for panel, lines in contents:
        values = [compute_latest_value(spec) for spec in panel.lines]
        latest_texts = dict(
            zip(map(id, panel.lines), _format_values(values, panel.unit), strict=True)
        )
        line_headers = []
        for spec, line in lines:
            columns += [line.steps, line.times, line.flags.astype(float), line.values, *line.band]
            columns.append(line.smoothed.ravel())
            line_headers.append(
                {
                    "label": spec.label,
                    "color": spec.color,
                    "latest": latest_texts[id(spec)],
                    "pointCount": len(line.steps),
                    "smoothedCount": line.smoothed.shape[1],
                    "hasBand": bool(line.band),
                }
            )
        panel_header = {"title": panel.title, "unit": panel.unit, "isSystem": panel.is_system}
        panel_headers.append(panel_header | {"lines": line_headers})
    header = {"kind": kind, "zoom": zoom, "windows": SMOOTHING_WINDOWS, "panels": panel_headers}
    return Frame(header, np.concatenate(columns).tobytes())
