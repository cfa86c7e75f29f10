"""Displays a job in a notebook cell: text, rich output and live plots."""

import time
from collections.abc import Sequence
from typing import Any

from nbdist.tracking.run import Run

from ..output_areas import OutputArea, UpdatableDisplay
from .deduplication import OutputItem
from .display_limiter import DisplayLimiter
from .history import MAX_ITEMS_PER_BLOCK, OutputHistory
from .limiter import OutputLimiter
from .live_rows import ROW_OPENED, LiveRow, format_rows, prefix_lines
from .observer import OutputObserver
lazy from ..charts.data.trials import SweepTrials
lazy from ..charts.live_plot import LivePlot  # a cell that logs nothing does not import matplotlib
lazy from ..charts.sweep.plot import SweepPlot

# Limits for one cell. Further runs, displays and live rows are shown as text.
_MAX_PLOTS = 10
_MAX_DISPLAYS = 500
_MAX_ROW_GROUPS = 500
_MAX_ROWS_PER_RANK = 30  # in one display, all of which is sent for each redraw
_LIVE_TAIL_LINES = 10
_RETENTION_DELAY_SECONDS = 1  # a shorter job's output is not retained for a page reload
_WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"


class _RowGroup:
    """Live rows with no other output between them, which share one display."""

    def __init__(self, area: OutputArea) -> None:
        self.rows: list[LiveRow] = []
        self.display = UpdatableDisplay(area)

    def draw_rows(self) -> None:
        self.rows = [row for row in self.rows if row.lines or not row.is_closed]
        self.display.set_text(format_rows(self.rows))


class NotebookObserver(OutputObserver):
    """Writes a job's output to `area`, and a live plot for each of its runs.

    A live row stays where it first appeared, as a widget does, until the output is truncated.
    """

    _last_group: _RowGroup | None
    """The group that further rows join, unless other output has followed it."""
    _rows_display: UpdatableDisplay
    _tail_display: UpdatableDisplay

    def __init__(self, plot: bool, ranks: Sequence[int], area: OutputArea) -> None:
        super().__init__(plot, ranks)
        self._area = area
        self._retention_time = time.monotonic() + _RETENTION_DELAY_SECONDS
        self._plots: dict[Run, LivePlot] = {}
        self._history = OutputHistory()
        self._display_limiter = DisplayLimiter()
        self._open_rows: list[LiveRow] = []
        self._live_groups: list[_RowGroup] = []
        self._reset_output_state()

    def on_run_updated(self, run: Run) -> None:
        is_plotted = self._shows_metrics and not self._sweep_output
        if is_plotted and run not in self._plots and len(self._plots) < _MAX_PLOTS:
            self._plots[run] = LivePlot(run, self._area)
        if run in self._plots:
            self._plots[run].mark_stale()
        else:
            super().on_run_updated(run)

    def on_tick(self) -> None:
        super().on_tick()
        if time.monotonic() > self._retention_time:
            self._area.retain_outputs()
        for run, plot in self._plots.items():
            # In a loop over runs, those that have ended need no more frames.
            if run.status == "running" or plot.is_stale:
                plot.refresh_widgets()

    def close(self) -> None:
        super().close()
        if self._limiter.overflow_line_count:
            self._tail_display.set_text(self._limiter.format_tail())
        self._limiter.close()
        for plot in self._plots.values():
            plot.show_final_image()

    def _write_lines(self, stream_name: str, label: str, lines: Sequence[str]) -> None:
        """Lines without a `label` are nbdist's notices, which are never truncated."""
        if not label and self._history.needs_replay:  # a later replay would erase the notice
            self._replay_history()
        if text := self._limiter.limit_lines(label, lines) if label else prefix_lines(label, lines):
            self._end_group()
            self._area.write_stream(stream_name, text)

    def _draw_floating_rows(self, text: str) -> None:
        self._rows_display.set_text(text)

    def _create_sweep_plot(self, trials: SweepTrials) -> SweepPlot | None:
        return SweepPlot(trials, self._area) if self._shows_metrics else None

    def _open_row(self, row: LiveRow) -> None:
        self._open_rows.append(row)
        self._show_items([row.rank], [(ROW_OPENED, row)])

    def _close_row(self, row: LiveRow) -> None:
        self._open_rows.remove(row)
        super()._close_row(row)

    def _add_to_group(self, row: LiveRow) -> None:
        if row in self._floating_rows:  # it is being replayed
            self._floating_rows.remove(row)
        group = self._last_group
        if group and len(group.rows) >= _MAX_ROWS_PER_RANK * len(self._rank_outputs):
            group.draw_rows()  # which discards erased rows
            if len(group.rows) > _MAX_ROWS_PER_RANK // 2 * len(self._rank_outputs):
                self._end_group()
        is_full = not self._last_group and self._group_count >= _MAX_ROW_GROUPS
        if is_full or self._limiter.overflow_line_count:
            self._floating_rows += [] if row.is_closed else [row]
            return
        if not self._last_group:
            self._last_group = _RowGroup(self._area)
            self._live_groups.append(self._last_group)
        self._last_group.rows.append(row)

    def _end_group(self) -> None:
        """Publishes the last group above the output that is about to follow it."""
        if group := self._last_group:
            self._last_group = None
            group.draw_rows()
            if group.rows and not group.display.is_published:  # its open rows are blank for now
                group.display.set_data({"text/plain": ""})
            self._group_count += group.display.is_published

    def _show_rich_output(self, label: str, content: dict[str, Any], is_update: bool) -> None:
        # A rank's widget has no comm to the browser, so only its other MIME types are shown.
        data = {mime: value for mime, value in content["data"].items() if mime != _WIDGET_MIME_TYPE}
        is_text = data.keys() <= {"text/plain"}
        is_static_text = is_text and not content["id"]
        if not is_update and (is_static_text or self._display_count >= _MAX_DISPLAYS):
            super()._show_rich_output(label, content, is_update)
            return
        if not is_update:
            self._end_group()
        data = self._display_limiter.limit_data(data, content["id"])
        if data.keys() <= {"text/plain"}:
            data = {"text/plain": prefix_lines(label, data.get("text/plain", "").split("\n"))[:-1]}
        elif not is_update:
            self._area.write_stream("stdout", f"{label.rstrip()}\n")
        self._display_count += not is_update
        self._area.publish_display(data, content["metadata"], content["id"], is_update)

    def _show_report(self, data: dict[str, str]) -> None:
        self._area.publish_display(data, {}, None, False)

    def _show_items(self, ranks: list[int], items: list[OutputItem]) -> None:
        item_type, content = items[-1]
        # Once output has been truncated, `clear_output` is ignored.
        if self._limiter.overflow_line_count or item_type == "update_display_data":
            self._write_items(ranks, items)
        elif item_type == "clear_output":
            self._history.clear_ranks(ranks, content["wait"])
            # An open row survives, as a text bar does by its next redraw.
            self._floating_rows = [
                row for row in self._open_rows if row.rank in ranks or row in self._floating_rows
            ]
        else:
            self._history.add_block(ranks, items)
            if not self._history.needs_replay:
                self._write_items(ranks, items)
            elif len(items) > MAX_ITEMS_PER_BLOCK:  # a replay would show only the last of them
                self._history.blocks.pop()
                self._replay_history()
                self._show_items(ranks, items)

    def _write_items(self, ranks: list[int], items: list[OutputItem]) -> None:
        if items[0][0] == ROW_OPENED:
            self._add_to_group(items[0][1])
        else:
            super()._show_items(ranks, items)

    def _redraw_live_output(self, is_final: bool) -> None:
        if self._history.needs_replay:
            self._replay_history()
        for group in self._live_groups:
            group.draw_rows()
        self._live_groups = [
            group
            for group in self._live_groups
            if group is self._last_group or not all(row.is_closed for row in group.rows)
        ]
        super()._redraw_live_output(is_final)
        if self._limiter.overflow_line_count and not is_final:
            self._tail_display.set_text(self._limiter.format_tail(_LIVE_TAIL_LINES))

    def _replay_history(self) -> None:
        self._history.needs_replay = False
        self._floating_rows = list(self._open_rows)  # except those that the history still has
        self._live_groups = []
        self._reset_output_state()
        self._clear_area(wait=bool(self._history.blocks))
        for ranks, items in self._history.blocks:
            self._write_items(ranks, items)

    def _clear_area(self, wait: bool) -> None:
        self._area.clear_output(wait)
        for plot in self._plots.values():
            plot.restore_after_clear()

    def _reset_output_state(self) -> None:
        self._limiter = OutputLimiter()
        self._display_limiter.reset_budget()
        self._display_count = self._group_count = 0
        self._last_group = None
        self._rows_display = UpdatableDisplay(self._area)
        self._tail_display = UpdatableDisplay(self._area)
