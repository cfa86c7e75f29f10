"""The base class of the job observers, which orders the ranks' output and labels it by rank."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import groupby, product
from operator import itemgetter
from typing import Any

from nbdist.protocol.jobs import PROGRESS_BAR_TYPE
from nbdist.protocol.profiles import PROFILE_TYPE, RankProfile
from nbdist.protocol.ranks import STREAM_NAMES
from nbdist.protocol.sweeps import SWEEP_TYPE, TRIAL_OUTPUT_TYPE, SweepProgress
from nbdist.system.rank_format import format_rank_ranges
from nbdist.tracking.run import Run

from ..charts.rank_tables import describe_straggler
from ..charts.run_summary import format_run_summary
from .deduplication import DISPLAY_TYPES, OutputDeduplicator, OutputItem
from .live_rows import ROW_CLOSED, ROW_OPENED, LiveRow, RankOutput, format_rows
lazy from ..charts.data.trials import SweepTrials
lazy from ..charts.sweep.plot import SweepPlot
lazy from .flame_graph import render_profiles
lazy from .sweep import SweepOutput

_LIVE_ROW_DELAY_SECONDS = 0.3  # for a line's newline to arrive, before it is shown as a live row
_REDRAW_INTERVAL_SECONDS = 0.2
_MAX_UPDATES_PER_REDRAW = 60  # well within Jupyter's rate limit


class OutputObserver(ABC):
    """A `JobObserver` whose subclasses write finished lines and draw live rows.

    Live rows are lines that may still change, such as progress bars. A label is a line's prefix,
    such as `[0-3] `. With `plot`, each run that the job logs to is summarized at the end.
    """

    def __init__(self, plot: bool, ranks: Sequence[int]) -> None:
        self._shows_metrics = plot
        self._runs_to_summarize: dict[Run, None] = {}  # an ordered set
        self._ranks = ranks
        self._profiles: dict[int, RankProfile] = {}
        self._deduplicator = OutputDeduplicator(ranks)
        self._rank_outputs: dict[int, RankOutput] = {}
        self._floating_rows: list[LiveRow] = []
        """Open rows that have no fixed position. Each is written as text when it closes."""
        self._pending_updates: dict[str, tuple[str, dict[str, Any]]] = {}
        """The label and latest content of each updated display, by display id."""
        self._next_redraw_time = 0.0
        self._sweep_output: SweepOutput | None = None

    def on_text(self, rank: int, name: str, text: str) -> None:
        self._get_rank_output(rank).add_text(name, text)

    def on_display(self, rank: int, kind: str, content: dict[str, Any]) -> None:
        if kind == PROGRESS_BAR_TYPE:
            output = self._get_rank_output(rank)
            output.update_bar(content["id"], content["text"], content["is_closed"])
            return
        if kind == PROFILE_TYPE:
            self._profiles[rank] = content["profile"]
            return
        if kind == SWEEP_TYPE:
            self._show_sweep_progress(content["progress"])
            return
        if kind == TRIAL_OUTPUT_TYPE and self._sweep_output:
            self._sweep_output.trial_output.add_output(**content)
            return
        # Other fields differ between ranks that display the same, and would prevent merging.
        fields = {name: content.get(name, {}) for name in ("data", "metadata", "wait")}
        display_id = (content.get("transient") or {}).get("display_id")
        fields["id"] = display_id and f"{display_id}@{rank}"
        self._get_rank_output(rank).add_display((kind, fields))

    def on_rank_finished(self, rank: int) -> None:
        self._get_rank_output(rank).finish_text()
        self._deduplicator.running_ranks.discard(rank)

    def flush_output(self) -> None:
        self._show_ready_blocks(flush=True)

    def on_notice(self, text: str) -> None:
        self.flush_output()
        self._write_lines("stderr", "", text.split("\n"))

    def on_run_updated(self, run: Run) -> None:
        if self._sweep_output:
            self._sweep_output.update_run(run)
        elif self._shows_metrics:
            self._runs_to_summarize[run] = None

    def on_tick(self) -> None:
        now = time.monotonic()
        for output in self._rank_outputs.values():
            output.promote_stalled_lines(now - _LIVE_ROW_DELAY_SECONDS)
        self._show_ready_blocks(flush=False)
        if now > self._next_redraw_time:
            self._next_redraw_time = now + _REDRAW_INTERVAL_SECONDS
            self._redraw_live_output(is_final=False)
            if self._sweep_output:
                self._sweep_output.refresh_output(self._has_live_rows())

    def close(self) -> None:
        for output in self._rank_outputs.values():
            output.close()
        self._deduplicator.running_ranks.clear()
        self._show_ready_blocks(flush=True)
        self._redraw_live_output(is_final=True)
        if self._sweep_output:
            self._sweep_output.close()
        for run in self._runs_to_summarize:
            summary = f"{format_run_summary(run)}\n{describe_straggler(run.activity)}".rstrip()
            self._write_lines("stdout", "", summary.split("\n"))
        if self._profiles:
            self._show_report(render_profiles(self._profiles, self._ranks))

    @abstractmethod
    def _write_lines(self, stream_name: str, label: str, lines: Sequence[str]) -> None:
        """Writes finished lines to "stdout" or "stderr", each prefixed with `label`."""

    @abstractmethod
    def _draw_floating_rows(self, text: str) -> None:
        """Replaces the floating rows that were drawn last."""

    def _has_live_rows(self) -> bool:
        """Whether `_draw_floating_rows` shows anything."""
        return True

    def _create_sweep_plot(self, trials: SweepTrials) -> SweepPlot | None:
        return None

    def _show_sweep_progress(self, progress: SweepProgress) -> None:
        if self._sweep_output:
            self._sweep_output.trials.set_progress(progress)
            return
        plot = self._create_sweep_plot(trials := SweepTrials(progress))
        self._sweep_output = SweepOutput(
            trials, plot, lambda name, lines: self._write_lines(name, "", lines), self._show_display
        )

    def _show_display(self, label: str, content: dict[str, Any], is_update: bool) -> None:
        """An update waits for the next redraw."""
        if is_update:
            self._pending_updates[content["id"]] = label, content
        else:
            self._show_rich_output(label, content, is_update=False)

    def _show_rich_output(self, label: str, content: dict[str, Any], is_update: bool) -> None:
        self._write_lines("stdout", label, content["data"].get("text/plain", "").split("\n"))

    def _show_report(self, data: dict[str, str]) -> None:
        """Shows nbdist's own MIME bundle, which no limit on the ranks' output applies to."""
        self._write_lines("stdout", "", data["text/plain"].split("\n"))

    def _show_items(self, ranks: list[int], items: list[OutputItem]) -> None:
        """All `items` must have the same type."""
        label, item_type = f"[{format_rank_ranges(ranks, ',')}] ", items[0][0]
        if item_type in STREAM_NAMES:
            self._write_lines(item_type, label, [line for _, line in items])
        elif item_type == "update_display_data":
            self._pending_updates.update({content["id"]: (label, content) for _, content in items})
        elif item_type in DISPLAY_TYPES:
            for _, content in items:
                self._show_rich_output(label, content, is_update=False)

    def _open_row(self, row: LiveRow) -> None:
        self._floating_rows.append(row)

    def _close_row(self, row: LiveRow) -> None:
        row.is_closed = True
        if row in self._floating_rows:
            self._floating_rows.remove(row)
            if row.lines:
                self._show_items([row.rank], [(row.stream_name, line) for line in row.lines])

    def _get_rank_output(self, rank: int) -> RankOutput:
        if rank not in self._rank_outputs:
            self._rank_outputs[rank] = RankOutput(rank, self._deduplicator)
        return self._rank_outputs[rank]

    def _show_ready_blocks(self, flush: bool) -> None:
        row_handlers = {ROW_OPENED: self._open_row, ROW_CLOSED: self._close_row}
        for ranks, items in list(self._deduplicator.pop_blocks(flush)):
            for item_type, same_type_items in groupby(items, itemgetter(0)):
                if item_type in row_handlers:
                    for _, rank in product(same_type_items, ranks):
                        row_handlers[item_type](self._rank_outputs[rank].event_rows.popleft())
                else:
                    self._show_items(ranks, list(same_type_items))

    def _redraw_live_output(self, is_final: bool) -> None:
        """Shows display updates and live rows: several times a second, and when the job ends."""
        max_updates = None if is_final else _MAX_UPDATES_PER_REDRAW
        for display_id in list(self._pending_updates)[:max_updates]:
            self._show_rich_output(*self._pending_updates.pop(display_id), is_update=True)
        if self._sweep_output and not is_final:
            self._draw_floating_rows("\n".join(self._sweep_output.list_live_lines()))
        else:
            self._draw_floating_rows(format_rows(self._floating_rows))
