"""The progress bar and the charts under a cell that runs or displays a sweep."""

import threading
import time
from importlib import import_module

from ...live_display import LiveDisplay, StaticOutput
from ...output_areas import OutputArea, UpdatableDisplay
from ..data.trials import SweepTrials
from .summary import format_progress_html, format_progress_text
from .updates import SweepEncoder
lazy from .fallback import render_sweep  # the widget does not wait for matplotlib
lazy from .widget import SweepWidget

_MIN_UPDATE_INTERVAL_SECONDS = 0.5
_INTERVAL_TO_CPU_TIME_RATIO = 100  # updates take at most 1% of one CPU, as the fallback does
_PROGRESS_INTERVAL_SECONDS = 1


class SweepPlot:
    """Shows `trials` in `area`: as a widget, with an image and a table as its fallback."""

    def __init__(self, trials: SweepTrials, area: OutputArea) -> None:
        self._trials, self._encoder = trials, SweepEncoder(trials)
        self._progress_display = UpdatableDisplay(area)
        self._next_update_time = self._next_progress_time = 0.0
        self._sent_revision = self._rendered_revision = -1
        self._show_progress()
        self._widget = SweepWidget() if area.is_interactive else None
        self._display = LiveDisplay(area, self._widget, self._render_fallback)
        self._figure_import = threading.Thread(
            target=import_module, args=[".fallback", __package__]
        )
        self._figure_import.start()

    def refresh_widgets(self) -> None:
        """Sends what is due. A batch client gets nothing before the sweep ends."""
        if not self._widget:
            return
        now, revision = time.monotonic(), self._trials.revision
        if now >= self._next_progress_time:
            self._next_progress_time = now + _PROGRESS_INTERVAL_SECONDS
            self._show_progress()
        if revision != self._sent_revision and now >= self._next_update_time:
            start_cpu_time, self._sent_revision = time.thread_time(), revision
            self._widget.send_update(*self._encoder.encode_update(is_final=False))
            interval = (time.thread_time() - start_cpu_time) * _INTERVAL_TO_CPU_TIME_RATIO
            self._next_update_time = now + max(_MIN_UPDATE_INTERVAL_SECONDS, interval)
        is_stale = revision != self._rendered_revision and not self._figure_import.is_alive()
        if is_stale and self._display.refresh_fallback():
            self._rendered_revision = revision

    def show_final_state(self) -> None:
        """Brings everything up to date. The widget stays, but this object cannot be reused."""
        self._show_progress()
        if self._widget:
            self._widget.send_update(*self._encoder.encode_update(is_final=True))
            self._display.retain_widget()
        self._display.update_fallback()
        del self._trials, self._encoder  # the display refers to this object

    def _show_progress(self) -> None:
        progress = self._trials.progress
        # The fallback's text begins with the progress.
        text = format_progress_text(progress) if not progress.end_time else ""
        html = format_progress_html(progress)
        self._progress_display.set_data({"text/html": html, "text/plain": text})

    def _render_fallback(self) -> StaticOutput:
        return render_sweep(self._trials)
