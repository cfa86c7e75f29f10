"""A matplotlib figure with a panel for each metric, and its rendering as PNG."""

import base64
import io
import math
import warnings
from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure

from nbdist.tracking.run import Run

from ..formatting import abbreviate_names, abbreviate_text
from .data.colors import TEXT_COLOR
from .data.curves import Curve, build_curves
from .data.selection import Axis
from .data.specs import PanelSpec, build_run_panels
from .panel import LEGEND_ROW_INCHES, LITERAL_TEXT_STYLE, Panel, layout_legend

_CSS_PIXELS_PER_INCH = 96
# The layout is fixed, because a layout engine would take as long as the drawing.
_FIGURE_TITLE_INCHES = 0.28
_PANEL_TITLE_INCHES = 0.3
_PANEL_HEIGHT_INCHES = 1.95
_TITLE_CHARACTER_INCHES = 0.095
_PANEL_WIDTH_INCHES_BY_COLUMN_COUNT = {1: 6.2, 2: 3.75, 3: 2.55}
_LEFT_MARGIN_INCHES = 0.62
_RIGHT_MARGIN_INCHES = 0.18
_BOTTOM_MARGIN_INCHES = 0.48


class RunFigure(Figure):
    """A grid of panels. It avoids pyplot, whose figures are global and would be displayed twice."""

    @property
    def css_width(self) -> int:
        return round(self.get_figwidth() * _CSS_PIXELS_PER_INCH)

    def to_png(self) -> bytes:
        """Renders at twice the CSS size, to be sharp on high-density screens."""
        png = io.BytesIO()
        with warnings.catch_warnings():  # a character that no font has is drawn as a box
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
            self.savefig(
                png,
                format="png",
                dpi=2 * _CSS_PIXELS_PER_INCH,
                facecolor="none",
                pil_kwargs={"compress_level": 3},
            )
        return png.getvalue()

    def to_html(self) -> str:
        source = f"data:image/png;base64,{base64.b64encode(self.to_png()).decode()}"
        return f'<img src="{source}" alt="the plot" width="{self.css_width}">'

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return self.to_png(), {"width": self.css_width}


def draw_run(run: Run) -> RunFigure:
    """Returns a new figure with a panel for each metric of `run`."""
    panels = build_run_panels(run)
    return draw_panels(run.name, panels, omitted_count=len(run.metrics) - len(panels))


def draw_panels(
    title: str,
    panels: Sequence[PanelSpec],
    smoothing: int = 1,
    log_scale: bool = False,
    axis: Axis = "step",
    omitted_count: int = 0,
) -> RunFigure:
    """Returns a new figure. Its title mentions `omitted_count` metrics that have no panel."""
    title = abbreviate_text(title, 60)
    if omitted_count:
        title += f"  (and {omitted_count} more metrics, not drawn)"
    curves_by_metric = {panel.title: build_curves(panel, smoothing, axis) for panel in panels}
    figure = create_figure()
    for metric, panel in create_panels(figure, title, curves_by_metric).items():
        panel.set_scales("seconds" if axis == "time" else "step", log_scale)
        panel.draw_curves(curves_by_metric[metric])
    return figure


def create_figure() -> RunFigure:
    figure = RunFigure(facecolor="none", dpi=_CSS_PIXELS_PER_INCH)
    figure.set_layout_engine("none")
    return figure


def create_panels(
    figure: Figure, title: str, curves_by_metric: Mapping[str, Sequence[Curve]]
) -> dict[str, Panel]:
    """Sizes `figure`, and adds an empty panel for each metric, with room for its legend."""
    metrics = list(curves_by_metric)
    column_count = 1 if len(metrics) < 2 else 2 if len(metrics) in (2, 4) else 3
    panel_width = _PANEL_WIDTH_INCHES_BY_COLUMN_COUNT[column_count]
    legend_row_count = max(
        (layout_legend(curves, panel_width).row_count for curves in curves_by_metric.values()),
        default=0,
    )
    heading_height = _PANEL_TITLE_INCHES + legend_row_count * LEGEND_ROW_INCHES
    column_width = _LEFT_MARGIN_INCHES + panel_width + _RIGHT_MARGIN_INCHES
    row_height = heading_height + _PANEL_HEIGHT_INCHES + _BOTTOM_MARGIN_INCHES
    width = column_count * column_width
    height = _FIGURE_TITLE_INCHES + math.ceil(len(metrics) / column_count) * row_height
    figure.set_size_inches(width, height)
    title_x, title_y = _LEFT_MARGIN_INCHES / width, 1 - 0.2 / height
    figure.text(title_x, title_y, title, size=9, color=TEXT_COLOR, **LITERAL_TEXT_STYLE)
    panel_titles = abbreviate_names(metrics, int(panel_width / _TITLE_CHARACTER_INCHES))
    panels = {}
    for index, metric in enumerate(metrics):
        row, column = divmod(index, column_count)
        left = (column * column_width + _LEFT_MARGIN_INCHES) / width
        row_end = _FIGURE_TITLE_INCHES + (row + 1) * row_height
        bottom = 1 - (row_end - _BOTTOM_MARGIN_INCHES) / height
        axes = figure.add_axes((left, bottom, panel_width / width, _PANEL_HEIGHT_INCHES / height))
        panels[metric] = Panel(axes, panel_titles[index], panel_width, legend_row_count)
    return panels
