"""Bounds the output of a sweep's trials: its first and last lines are shown, and all are logged."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from nbdist.protocol.jobs import PROGRESS_BAR_TYPE
from nbdist.protocol.ranks import STREAM_NAMES

from ..charts.data.trials import format_trial_label
from ..formatting import abbreviate_text
from .limiter import OutputLimiter
from .terminal_emulator import TerminalEmulator
lazy from .display_limiter import DisplayLimiter

type DisplayCallback = Callable[[str, dict[str, Any], bool], None]
"""Takes a label, a display's content, and whether it is an update."""

_HEAD_LINE_COUNT = 10
_TAIL_LINE_COUNT = 5
_MAX_LIVE_ROW_COUNT = 4
_MAX_LIVE_ROW_LENGTH = 200
_MAX_RICH_DISPLAY_COUNT = 3


class _RunningOutput:
    """The text of a running trial that may still change."""

    def __init__(self) -> None:
        self.emulators: dict[tuple[str, str], TerminalEmulator] = defaultdict(TerminalEmulator)
        """By label and stream name."""
        self.bars: dict[tuple[str, object], str] = {}
        """By label and id. A display's latest update counts as a bar."""

    def list_rows(self) -> list[str]:
        rows = [label + text for (label, _), text in self.bars.items()]
        for (label, _), emulator in self.emulators.items():
            rows += [label + row for row in emulator.live_rows if row.strip()]
        return rows


class TrialOutput:
    """Passes the first lines to `write_lines`, and the first rich displays to `show_display`."""

    def __init__(
        self, write_lines: Callable[[Sequence[str]], None], show_display: DisplayCallback
    ) -> None:
        self._write_lines, self._show_display = write_lines, show_display
        self._limiter = OutputLimiter(_HEAD_LINE_COUNT)
        self._display_limiter: DisplayLimiter | None = None
        self._outputs: dict[int, _RunningOutput] = defaultdict(_RunningOutput)
        self._shown_display_ids: list[str | None] = []

    def add_output(self, number: int, rank: int, kind: str, content: Any) -> None:
        """`kind` is a stream's name or a display's message type. `rank` is within the trial."""
        output = self._outputs[number]
        label = f"[{format_trial_label(number)}{f', rank {rank}' * bool(rank)}] "
        if kind in STREAM_NAMES:
            self._add_lines(label, output.emulators[label, kind].feed_text(content))
        elif kind == PROGRESS_BAR_TYPE and content["is_closed"]:
            if output.bars.pop((label, content["id"]), None) is not None:
                self._add_lines(label, content["text"].splitlines())
        elif kind == PROGRESS_BAR_TYPE:
            output.bars[label, content["id"]] = content["text"]
        elif "data" in content:
            self._add_display(output, label, content, kind == "update_display_data")

    def finish_trial(self, number: int) -> None:
        if output := self._outputs.pop(number, None):
            self._add_lines("", output.list_rows())
            for (label, _), emulator in output.emulators.items():
                self._add_lines(label, emulator.pop_partial_line())

    def list_live_lines(self) -> list[str]:
        """Returns the last lines, and a few of the running trials' progress bars."""
        rows = [row for output in self._outputs.values() for row in output.list_rows()]
        rows = [abbreviate_text(row, _MAX_LIVE_ROW_LENGTH) for row in rows[:_MAX_LIVE_ROW_COUNT]]
        return self._list_tail() + rows

    def close(self) -> None:
        for number in list(self._outputs):
            self.finish_trial(number)
        self._write_lines(self._list_tail())
        self._limiter.close()

    def _add_display(
        self, output: _RunningOutput, label: str, content: dict[str, Any], is_update: bool
    ) -> None:
        data, display_id = content["data"], (content.get("transient") or {}).get("display_id")
        display_id, text = display_id and label + display_id, data.get("text/plain", "")
        fields = {"data": data, "metadata": content.get("metadata", {}), "id": display_id}
        if is_update and display_id in self._shown_display_ids:
            self._show_display(label, fields, True)
        elif is_update:
            output.bars[label, display_id] = text
        elif data.keys() <= {"text/plain"}:
            self._add_lines(label, text.split("\n"))
        elif len(self._shown_display_ids) < _MAX_RICH_DISPLAY_COUNT:
            self._shown_display_ids.append(display_id)
            self._show_display(label, fields, False)
        else:
            self._display_limiter = self._display_limiter or DisplayLimiter()
            notice = f"… A display is not shown. {self._display_limiter.save_data(data)}"
            self._add_lines(label, [notice])

    def _add_lines(self, label: str, lines: Sequence[str]) -> None:
        # One tail for all labels, of which there may be thousands.
        if text := self._limiter.limit_lines("", [label + line for line in lines]):
            self._write_lines(text[:-1].split("\n"))

    def _list_tail(self) -> list[str]:
        if not self._limiter.overflow_line_count:
            return []
        return self._limiter.format_tail(_TAIL_LINE_COUNT).split("\n")
