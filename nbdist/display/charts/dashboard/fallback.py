"""The image and the table that a saved notebook keeps of a dashboard."""

from html import escape

from ...live_display import StaticOutput
from ..comparison_table import build_comparison_table
from ..rank_tables import format_activity_html
from ..tables import format_html_table, format_text_table
from .state import DashboardState
lazy from ..figure import RunFigure, draw_panels


class DashboardFallback:
    """Copies what it needs of `state`, so that the slow drawing needs no lock."""

    def __init__(self, state: DashboardState) -> None:
        panels, self.text = state.build_panels()
        self._panels = [panel for panel in panels if not panel.is_system]
        self._html = f"<div>{escape(self.text)}</div>"
        self._view = state.smoothing.value, state.log_scale.value, state.axis.value.lower()
        runs_by_label, metrics = state.get_selected_runs(), state.get_drawn_metrics()
        self._omitted_count = len(state.metrics.value) - len(metrics)
        groups = state.group_runs()
        self._title = (
            "Each run's mean over the chosen ranks, and their range"
            if groups.value is None
            else "Each group's mean over its runs, and their range"
        )
        if panels or not self.text:
            colors = {run: group.color for group in groups.groups for run in group.runs}
            table = build_comparison_table(runs_by_label, metrics, state.ranks.value, colors)
            self.text = f"{format_text_table(*table)}\n{self.text}".strip()
            self._html += format_html_table(*table)
        if len(runs_by_label) == 1:
            [run] = runs_by_label.values()
            self._title = run.name
            self._html += format_activity_html(run.activity)

    def draw_figure(self) -> RunFigure | None:
        if not self._panels:
            return None
        return draw_panels(self._title, self._panels, *self._view, self._omitted_count)

    def render_output(self) -> StaticOutput:
        image_html = figure.to_html() if (figure := self.draw_figure()) else ""
        return {"text/html": f"<div>{image_html}{self._html}</div>", "text/plain": self.text}, {}
