"""Turns one rank's output into a sequence of finished lines, displays and live rows."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from nbdist.protocol.ranks import STREAM_NAMES

from .deduplication import OutputDeduplicator, OutputItem
from .terminal_emulator import TerminalEmulator

# The types of the items that mark where in a rank's output a live row starts and ends.
ROW_OPENED, ROW_CLOSED = "row_opened", "row_closed"
_MAX_BAR_CHARACTERS = 2000


@dataclass(eq=False)
class LiveRow:
    """Text that is redrawn in place: a tqdm bar, or the lines that a stream may still overwrite."""

    rank: int
    stream_name: str
    lines: list[str] = field(default_factory=list)
    is_closed: bool = False
    """Whether its `ROW_CLOSED` item has been shown."""

    def set_lines(self, lines: Iterable[str]) -> None:
        self.lines = [line.rstrip() for line in lines if line.strip()]


class RankOutput:
    """Adds the output of `rank` to `deduplicator`, in the order in which the rank produced it."""

    def __init__(self, rank: int, deduplicator: OutputDeduplicator) -> None:
        self.event_rows: deque[LiveRow] = deque()
        """The row of each queued row item. The items omit it, so that they merge across ranks."""
        self._rank = rank
        self._deduplicator = deduplicator
        self._emulators = {name: TerminalEmulator() for name in STREAM_NAMES}
        self._open_rows: dict[int | str, LiveRow] = {}
        """By a bar's id, or by the name of an emulator's stream."""

    def add_text(self, stream_name: str, text: str) -> None:
        emulator = self._emulators[stream_name]
        follows_rows = emulator.is_plain_text(text)
        if lines := emulator.feed_text(text):
            self._finish_streams(name for name in STREAM_NAMES if name != stream_name)
            if follows_rows:
                self._finish_rows(stream_name)
            else:  # `lines` includes the earlier rows, and any others follow it
                self._close_row(stream_name, [])
            self._add_lines(stream_name, lines)
        self._update_stream_row(stream_name)

    def add_display(self, item: OutputItem) -> None:
        if item[0] != "update_display_data":
            self._finish_streams(STREAM_NAMES)
        self._deduplicator.add_items(self._rank, [item])

    def update_bar(self, bar_id: int, text: str, is_closed: bool) -> None:
        """Closing a bar that only an earlier job drew has no effect."""
        lines = text[:_MAX_BAR_CHARACTERS].splitlines()
        if is_closed:
            self._close_row(bar_id, lines)
            return
        if bar_id not in self._open_rows:
            self._finish_streams(STREAM_NAMES)
        self._update_row(bar_id, "stderr", lines)

    def promote_stalled_lines(self, cutoff_time: float) -> None:
        """Shows partial lines that began by `cutoff_time` as live rows."""
        for name, emulator in self._emulators.items():
            self._add_lines(name, emulator.promote_stalled_line(cutoff_time))
            self._update_stream_row(name)

    def finish_text(self) -> None:
        self._finish_streams(STREAM_NAMES)

    def close(self) -> None:
        self.finish_text()
        for key, row in list(self._open_rows.items()):
            self._close_row(key, row.lines)

    def _finish_streams(self, stream_names: Iterable[str]) -> None:
        """Ends the text that precedes other output."""
        for name in stream_names:
            self._finish_rows(name)
            self._add_lines(name, self._emulators[name].pop_partial_line())

    def _finish_rows(self, stream_name: str) -> None:
        """Closes the rows above the cursor. The others reopen below the next output."""
        if lines := self._emulators[stream_name].pop_rows_above_cursor():
            self._close_row(stream_name, lines)

    def _update_stream_row(self, stream_name: str) -> None:
        lines = self._emulators[stream_name].live_rows
        if stream_name in self._open_rows or any(map(str.strip, lines)):
            self._update_row(stream_name, stream_name, lines)

    def _update_row(self, key: int | str, stream_name: str, lines: list[str]) -> None:
        if key not in self._open_rows:
            self._open_rows[key] = LiveRow(self._rank, stream_name)
            self._add_row_item(ROW_OPENED, self._open_rows[key])
        self._open_rows[key].set_lines(lines)

    def _close_row(self, key: int | str, lines: list[str]) -> None:
        if row := self._open_rows.pop(key, None):
            row.set_lines(lines)
            self._add_row_item(ROW_CLOSED, row)

    def _add_row_item(self, item_type: str, row: LiveRow) -> None:
        self.event_rows.append(row)
        self._deduplicator.add_items(self._rank, [(item_type, None)])

    def _add_lines(self, stream_name: str, lines: list[str]) -> None:
        if lines:
            self._deduplicator.add_items(self._rank, [(stream_name, line) for line in lines])


def format_rows(rows: Iterable[LiveRow]) -> str:
    """Labels the lines of `rows`, and interleaves the ranks so that like bars are adjacent."""
    line_counts: Counter[int] = Counter()
    entries = []
    for row in rows:
        entries += [(i, row.rank, line) for i, line in enumerate(row.lines, line_counts[row.rank])]
        line_counts[row.rank] += len(row.lines)
    return "\n".join(f"[{rank}] {line}" for _, rank, line in sorted(entries))


def prefix_lines(label: str, lines: Sequence[str]) -> str:
    """Joins `lines`, with `label` before each and a newline after each."""
    return label + f"\n{label}".join(lines) + "\n" if lines else ""
