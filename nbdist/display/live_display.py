"""A widget, with a static output that is shown instead whenever the widget is not live."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

from nbdist.compat.jupyterlab import FALLBACK_STYLE_HTML, LIVE_WIDGET_CLASS

from .output_areas import MimeBundle, OutputArea, UpdatableDisplay

type StaticOutput = tuple[MimeBundle, MimeBundle]
"""The data and the metadata of a display."""

_MIN_REFRESH_INTERVAL_SECONDS = 5
_INTERVAL_TO_CPU_TIME_RATIO = 100  # rendering takes at most 1% of one CPU from the ranks
_MAX_RETAINED_WIDGETS = 20

_retained_displays: deque[LiveDisplay] = deque()
"""Those of ended jobs that are still interactive, oldest first."""


class LiveDisplay:
    """Appends a style sheet, `widget` and its static fallback to `area`, as adjacent outputs.

    The style sheet shows the widget while it is connected to its kernel, and otherwise the
    fallback. That is `placeholder` until `render_fallback` is first called. With no `widget`,
    the fallback is the only output.
    """

    def __init__(
        self,
        area: OutputArea,
        widget: Any,
        render_fallback: Callable[[], StaticOutput],
        placeholder: str = "",
    ) -> None:
        self._widget, self._render_fallback = widget, render_fallback
        self._displays = [UpdatableDisplay(area) for _ in range(3)]
        self._style_display, self._widget_display, self._fallback_display = self._displays
        self._next_refresh_time = time.monotonic() + _MIN_REFRESH_INTERVAL_SECONDS
        if widget:
            area.retain_outputs()
            widget.add_class(LIVE_WIDGET_CLASS)
            view = {"version_major": 2, "version_minor": 1, "model_id": widget.model_id}
            self._style_display.set_data({"text/html": FALLBACK_STYLE_HTML, "text/plain": ""})
            self._widget_display.set_data(
                {"application/vnd.jupyter.widget-view+json": view, "text/plain": ""}
            )
        self._fallback_display.set_data({"text/plain": placeholder})

    def update_fallback(self) -> None:
        """Renders the fallback now."""
        start_cpu_time = time.thread_time()
        self._fallback_display.set_data(*self._render_fallback())
        cpu_seconds = time.thread_time() - start_cpu_time
        interval = max(_MIN_REFRESH_INTERVAL_SECONDS, cpu_seconds * _INTERVAL_TO_CPU_TIME_RATIO)
        self._next_refresh_time = time.monotonic() + interval

    def refresh_fallback(self) -> bool:
        """Calls `update_fallback` if its CPU budget allows that, and returns whether it did."""
        if is_due := time.monotonic() >= self._next_refresh_time:
            self.update_fallback()
        return is_due

    def retain_widget(self) -> None:
        """Keeps an ended job's widget interactive, and closes the oldest beyond the limit."""
        _retained_displays.append(self)
        if len(_retained_displays) > _MAX_RETAINED_WIDGETS:
            oldest = _retained_displays.popleft()
            oldest.remove_widget()
            oldest._widget.close()

    def remove_widget(self) -> None:
        """Leaves only the fallback. Call it before closing the widget."""
        self._widget_display.set_text("")
        self._style_display.set_text("")

    def restore_after_clear(self) -> None:
        for display in self._displays:
            display.restore_after_clear()
