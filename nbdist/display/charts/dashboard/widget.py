"""The dashboard's widget, and the thread that keeps it up to date while a page shows it."""

import json
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import traitlets

from nbdist.compat.ipython import get_running_kernel
from nbdist.compat.ipywidgets import OnDemandWidget
from nbdist.errors import NbdistError

from ...bundles import read_bundle
from ...live_display import LiveDisplay, StaticOutput
from ...output_areas import RunningCellArea
from ..data.frames import encode_frame
from .fallback import DashboardFallback
from .state import DashboardState
from .updates import UpdateEncoder, apply_change
lazy from ..figure import RunFigure

_PLACEHOLDER = "The dashboard is loading. If it does not appear, run this cell again."
_MIN_POLL_INTERVAL_SECONDS = 1
_INTERVAL_TO_CPU_TIME_RATIO = 20  # following takes at most 5% of one CPU
_MAX_UNRENDERED_DASHBOARDS = 4

_unrendered_dashboards: dict[Dashboard, None] = {}
"""Those that are connected although no page has rendered them, oldest first."""


class Dashboard(OnDemandWidget):
    """Plots and tabulates the selected runs, out of `runs` or, if that is empty, the stored ones.

    `nbdist.dashboard` describes its controls.
    """

    _esm = read_bundle("dashboard")
    update = traitlets.Dict().tag(sync=True)
    """The latest update. It is a trait so that a view is drawn even while a later cell runs."""
    display_count = traitlets.Int().tag(sync=True)

    def __init__(self, runs: Sequence[Any]) -> None:
        super().__init__()
        self._state = state = DashboardState(runs)
        self.runs, self.metrics, self.ranks = state.runs, state.metrics, state.ranks
        self.smoothing, self.log_scale, self.axis = state.smoothing, state.log_scale, state.axis
        self.group_by, self.best = state.group_by, state.best
        self._lock = threading.RLock()
        self._is_changing = False
        self._encoder = UpdateEncoder(state)
        self._has_view = False
        self._change_id: str | None = None
        self._displays: list[LiveDisplay] = []
        self._stop_event: threading.Event | None = None
        self._fallback: DashboardFallback | None = None
        self._figure: RunFigure | None = None
        self._has_new_choices = self._has_new_points = False
        for control in state.get_controls().values():
            control.observe(self._handle_assignment, "value")
        self.on_msg(type(self)._handle_message)

    def __repr__(self) -> str:
        return self._get_fallback().text

    @property
    def figure(self) -> RunFigure | None:
        """The current plot as a matplotlib figure, or None if nothing is drawn."""
        with self._lock:
            self._figure = self._figure or self._get_fallback().draw_figure()
            return self._figure

    def reload(self) -> None:
        """Reads new runs and points now. A dashboard that is displayed does so by itself."""
        with self._change_state():
            self._state.set_runs(self._state.run_source.read_versions())
        self._invalidate_fallbacks()

    def prepare_connection(self) -> None:
        with self._lock:
            self._has_view = False
            self._send_update(is_complete=True)
        self._start_following()

    def close(self) -> None:
        """Disconnects the dashboard, which leaves its image. Displaying it connects it again."""
        _unrendered_dashboards.pop(self, None)
        if self.comm:
            with self._lock:
                self._stop_following()
                self._update_fallbacks()
                for display in self._displays:
                    display.remove_widget()
                super().close()
                self._displays, self.update = [], {}
                self._encoder = UpdateEncoder(self._state)

    def _ipython_display_(self) -> None:
        if not get_running_kernel():
            print(repr(self))
            return
        if self.comm:  # a new view needs a complete update
            self.prepare_connection()
        self.display_count += 1
        area = RunningCellArea()
        widget = self if area.is_interactive else None  # a batch client would only save its state
        self._displays.append(LiveDisplay(area, widget, self._render_fallback, _PLACEHOLDER))
        self._invalidate_fallbacks()

    def _get_fallback(self) -> DashboardFallback:
        with self._lock:
            self._fallback = self._fallback or DashboardFallback(self._state)
            return self._fallback

    def _render_fallback(self) -> StaticOutput:
        return self._get_fallback().render_output()

    @contextmanager
    def _change_state(self) -> Iterator[None]:
        """Sends one update for all of the block's assignments."""
        with self._lock:
            self._is_changing = True
            try:
                yield
                self._state.update_options()
            finally:
                self._is_changing = False
            self._fallback = self._figure = None
            if self.comm:
                self._send_update(is_complete=not self._has_view)

    def _send_update(self, is_complete: bool) -> None:
        update, data = self._encoder.encode_update(is_complete)
        self.update = {
            "json": json.dumps(update),  # ipywidgets would search each row for buffers
            "data": data,
            "isComplete": is_complete,
            "changeId": self._change_id,
            "revision": self.update.get("revision", 0) + 1,
        }

    def _invalidate_fallbacks(self) -> None:
        """The thread renders them later, so that they never delay a chart."""
        self._has_new_choices = True
        if not self._stop_event:
            self._update_fallbacks()

    def _update_fallbacks(self) -> None:
        if self._has_new_choices:
            self._has_new_choices = self._has_new_points = False
            for display in list(self._displays):
                display.update_fallback()
        elif self._has_new_points:
            refreshed = [display.refresh_fallback() for display in list(self._displays)]
            self._has_new_points = not all(refreshed)

    def _handle_assignment(self, _change: object) -> None:
        with self._lock:
            if self._is_changing:
                return
            with self._change_state():
                pass  # the assignment has been made
        self._invalidate_fallbacks()

    def _handle_message(self, message: dict[str, Any], _buffers: object) -> None:
        with self._lock:
            match message["type"]:
                case "open":
                    self._has_view = True
                    self._start_following()
                    if message["revision"] != self.update["revision"]:
                        self._send_update(is_complete=True)
                case "close" if message["displayCount"] == self.display_count:
                    self._stop_following()
                    if self._displays and message["hadView"]:
                        self.close()
                    elif self._displays:
                        self._register_as_unrendered()
                case "change":
                    self._change_id = message["id"]
                    with self._change_state():
                        apply_change(self._state, message["change"])
                    self._invalidate_fallbacks()
                case "media":
                    self._encoder.media_feed.select_media(message["name"], message["selection"])
                    self._send_update(is_complete=False)
                case "detail":
                    header, data = encode_frame(self._state.build_panels()[0], message["zoom"])
                    self.send(header, [data])

    def _register_as_unrendered(self) -> None:
        """A page cannot tell whether the output was cleared, or is yet to be rendered."""
        _unrendered_dashboards[self] = None
        if len(_unrendered_dashboards) > _MAX_UNRENDERED_DASHBOARDS:
            next(iter(_unrendered_dashboards)).close()

    def _start_following(self) -> None:
        _unrendered_dashboards.pop(self, None)
        if not self._stop_event:
            self._stop_event = event = threading.Event()
            name = "nbdist dashboard"
            threading.Thread(target=self._follow_runs, args=[event], name=name, daemon=True).start()

    def _stop_following(self) -> None:
        if self._stop_event:
            self._stop_event.set()
            self._stop_event = None

    def _follow_runs(self, stop_event: threading.Event) -> None:
        cpu_seconds = 0.0
        while not stop_event.wait(
            max(_MIN_POLL_INTERVAL_SECONDS, cpu_seconds * _INTERVAL_TO_CPU_TIME_RATIO)
        ):
            with suppress(NbdistError):  # a run was deleted, which the next poll notices
                self._update_fallbacks()
            start_cpu_time = time.thread_time()
            with self._lock:
                if (versions := self._state.run_source.read_versions()) != self._state.versions:
                    drawn_versions = self._state.get_selected_versions()
                    with self._change_state():
                        self._state.set_runs(versions)
                    self._has_new_points |= drawn_versions != self._state.get_selected_versions()
            cpu_seconds = time.thread_time() - start_cpu_time
