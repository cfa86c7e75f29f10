"""The widget of the live plot, which frontend/src/entries/live.ts draws."""

import threading
import time
from contextlib import suppress
from typing import Any

import anywidget
import traitlets

from nbdist.errors import NbdistError
from nbdist.tracking import store
from nbdist.tracking.registry import registry
from nbdist.tracking.run import Run
from nbdist.tracking.series import SeriesKey

from ..bundles import read_bundle
from .data.frames import TailEncoder, encode_frame
from .data.media import MediaFeed
from .data.specs import MAX_PANELS, PanelSpec, build_run_panels, build_system_panels

_MIN_OVERVIEW_INTERVAL_SECONDS = 1
_OVERVIEW_INTERVAL_TO_CPU_TIME_RATIO = 200  # overviews take at most 0.5% of one CPU from the ranks


class LiveWidget(anywidget.AnyWidget):
    """Shows a growing run: by tails, and periodically by a smoothed and downsampled overview.

    The overview and the media are traits, so that a new view has them without a request. The
    widget outlives its cell, and so refers to the run by its id, which keeps no points in memory.
    """

    _esm = read_bundle("live")
    overview = traitlets.Dict().tag(sync=True)
    media = traitlets.Dict().tag(sync=True)

    def __init__(self, run: Run) -> None:
        self.has_tail = False
        """Whether a tail has followed the last overview."""
        self._run_id = run.id
        self._final_lengths: dict[SeriesKey, int] | None = None
        self._tail_encoder: TailEncoder | None = None
        self._series_count = 0
        self._next_overview_time = 0.0
        self._media_feed = MediaFeed()
        self._media_lock = threading.RLock()  # a background cell's frames have their own thread
        super().__init__()
        self._send_overview(run)
        self.on_msg(self._answer_request)

    def send_changes(self, run: Run) -> None:
        encoder = self._tail_encoder
        # A restart replaces points, which a tail cannot express.
        is_append_only = self._series_count == _count_series(run) and not run.restarts
        is_due = time.monotonic() >= self._next_overview_time
        if not encoder or encoder.needs_overview or not is_append_only or is_due:
            self._send_overview(run)
        elif frame := encoder.encode_tail():
            self.has_tail = True
            self.send(frame.header, [frame.data])

    def send_final_overview(self, run: Run) -> None:
        self._send_overview(run)
        self._tail_encoder = None
        self._final_lengths = {key: len(run.read_points(key)) for key in list(run.points)}

    def close(self) -> None:
        if self.comm:
            self.layout.close()
        super().close()

    def _send_overview(self, run: Run) -> None:
        start_cpu_time = time.thread_time()
        self.has_tail, self._series_count = False, _count_series(run)
        panels, title = _build_panels(run), str(run.name)
        frame = encode_frame(panels)
        self._tail_encoder = TailEncoder(panels)
        if (omitted_count := len(run.metrics) - MAX_PANELS) > 0:
            title += f" (and {omitted_count} more metrics, not drawn)"
        self.overview = {"title": title, "header": frame.header, "data": frame.data}
        self._send_media(run)
        interval = (time.thread_time() - start_cpu_time) * _OVERVIEW_INTERVAL_TO_CPU_TIME_RATIO
        self._next_overview_time = time.monotonic() + max(_MIN_OVERVIEW_INTERVAL_SECONDS, interval)

    def _send_media(self, run: Run) -> None:
        with self._media_lock:
            if update := self._media_feed.build_update({str(run.name): run}):
                sections = [*self.media.get("sections", ()), *update["sections"]]
                update["sections"] = list({item["name"]: item for item in sections}.values())
                # The viewer waits for a change, also if its request selected what it already has.
                self.media = update | {"revision": self.media.get("revision", 0) + 1}

    def _answer_request(self, _widget: object, request: dict[str, Any], _buffers: object) -> None:
        """If the run has been deleted, the view keeps what it has."""
        panels: list[PanelSpec] = []
        with suppress(NbdistError):
            run = registry.runs.get(self._run_id) or store.load_run(
                store.get_run_path(self._run_id)
            )
            if run and "zoom" in request:
                panels = _build_panels(self._truncate_run(run))
            elif run:
                with self._media_lock:
                    self._media_feed.select_media(request["name"], request["selection"])
                    self._send_media(run)
        if "zoom" in request:
            frame = encode_frame(panels, request["zoom"])
            self.send(frame.header, [frame.data])

    def _truncate_run(self, run: Run) -> Run:
        """Omits what later cells have logged to `run`."""
        if self._final_lengths is None:
            return run
        lengths = self._final_lengths.items()
        points = {
            key: run.read_points(key)[:length] for key, length in lengths if key in run.points
        }
        return Run(points=points, system_points=run.system_points, started=run.started)


def _build_panels(run: Run) -> list[PanelSpec]:
    return build_run_panels(run) + build_system_panels(run)


def _count_series(run: Run) -> int:
    return len(run.points) + len(run.system_points)
