"""The charts and the table of rank activity under a cell that logs."""

import base64
import threading
import time
from importlib import import_module
from typing import NamedTuple

from nbdist.tracking.run import Run

from ..live_display import LiveDisplay, StaticOutput
from ..output_areas import OutputArea, UpdatableDisplay
from .rank_tables import format_activity_html, format_activity_text
from .run_summary import format_run_summary
lazy from .figure import draw_run  # the first chart does not wait for matplotlib
lazy from .live_widget import LiveWidget

_DEBOUNCE_SECONDS = 0.02  # the ranks report simultaneously, so one frame can include all of them
_MIN_FRAME_INTERVAL_SECONDS = 0.1
_FRAME_INTERVAL_TO_CPU_TIME_RATIO = 10  # frames take CPU time from the ranks
_TABLE_INTERVAL_SECONDS = 2  # the browser takes longer to replace an output than to draw a frame


class _LiveView(NamedTuple):
    widget: LiveWidget
    display: LiveDisplay


class LivePlot:
    """Shows `run` in `area`: as a widget, with an image as its fallback."""

    def __init__(self, run: Run, area: OutputArea) -> None:
        self._run = run
        self._area = area
        self._view: _LiveView | None = None
        self._table_display = UpdatableDisplay(area)
        # On another thread, since frames would stop for as long as matplotlib's import takes.
        self._figure_import = threading.Thread(target=import_module, args=[".figure", __package__])
        self._report_count = 0
        """Since the last frame."""
        self._first_report_time = self._next_frame_time = self._next_table_time = 0.0
        self._is_fallback_stale = True

    @property
    def is_stale(self) -> bool:
        """Whether there are points that no overview has included."""
        return self._report_count > 0 or bool(self._view and self._view.widget.has_tail)

    def mark_stale(self) -> None:
        """Is called for each rank's report of new points."""
        if not self._report_count:
            self._first_report_time = time.monotonic()
        self._report_count += 1
        self._is_fallback_stale = True
        if self._view and self._report_count == self._run.world_size:  # sooner than the next tick
            self.refresh_widgets()

    def refresh_widgets(self) -> None:
        """Sends what is due. A batch client gets nothing before the cell ends."""
        if not self._area.is_interactive:
            return
        view, now = self._view or self._create_view(), time.monotonic()
        is_complete = self._report_count >= self._run.world_size
        is_ready = self._report_count and (
            is_complete or now >= self._first_report_time + _DEBOUNCE_SECONDS
        )
        # System series also grow while nothing is logged.
        is_idle = now >= self._next_frame_time + _TABLE_INTERVAL_SECONDS and not self._report_count
        if now < self._next_frame_time or not (is_ready or is_idle):
            return
        self._send_frame(view.widget)
        # These follow a frame, since the next report is then farthest away.
        if now >= self._next_table_time:
            self._next_table_time = now + _TABLE_INTERVAL_SECONDS
            self._show_table()
        if self._is_fallback_stale and not self._figure_import.is_alive():
            self._is_fallback_stale = not view.display.refresh_fallback()

    def restore_after_clear(self) -> None:
        if self._view:
            self._view.display.restore_after_clear()
        self._table_display.restore_after_clear()

    def show_final_image(self) -> None:
        """Brings everything up to date. The widget stays, but this object cannot be reused."""
        # Without activity the kernel itself has logged, in an ordinary cell.
        if self._view or (self._area.is_interactive and self._run.activity):
            view = self._view or self._create_view()
            view.widget.send_final_overview(self._run)
            view.display.update_fallback()
            view.display.retain_widget()
        else:
            UpdatableDisplay(self._area).set_data(*self._render_fallback())
        self._show_table()
        del self._run  # the display refers to this object

    def _create_view(self) -> _LiveView:
        widget, summary = LiveWidget(self._run), format_run_summary(self._run)
        display = LiveDisplay(self._area, widget, self._render_fallback, summary)
        self._view = _LiveView(widget, display)
        self._figure_import.start()
        return self._view

    def _send_frame(self, widget: LiveWidget) -> None:
        start_time, start_cpu_time = time.monotonic(), time.thread_time()
        self._report_count = 0
        widget.send_changes(self._run)
        interval = (time.thread_time() - start_cpu_time) * _FRAME_INTERVAL_TO_CPU_TIME_RATIO
        self._next_frame_time = start_time + max(_MIN_FRAME_INTERVAL_SECONDS, interval)

    def _show_table(self) -> None:
        if activity := self._run.activity:
            html, text = format_activity_html(activity), format_activity_text(activity)
            self._table_display.set_data({"text/html": html, "text/plain": text})

    def _render_fallback(self) -> StaticOutput:
        summary = {"text/plain": format_run_summary(self._run)}
        if not self._run.metrics:  # it has only media
            return summary, {}
        figure = draw_run(self._run)
        png = base64.b64encode(figure.to_png()).decode()
        return {"image/png": png} | summary, {"image/png": {"width": figure.css_width}}
