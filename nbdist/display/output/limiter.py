"""Truncates a cell's text to a size that a notebook can hold, and logs all of it to a file."""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, takewhile
from pathlib import Path
from typing import IO

from nbdist.tracking.redaction import redact_value
from nbdist.tracking.run import generate_run_id
from nbdist.tracking.store import create_directory, create_private_file, get_runs_directory

from ..formatting import abbreviate_text
from .live_rows import prefix_lines

_MAX_HEAD_LINES = 1000
MAX_HEAD_CHARACTERS = 200_000
_MAX_TAIL_LINES = 200
_MAX_TAIL_LINE_CHARACTERS = 500
MAX_LOG_CHARACTERS = 1 << 30


class OutputLimiter:
    """Passes the first lines (the head) through, and keeps the last ones (the tail).

    The log file is created when the head overflows.
    """

    def __init__(self, max_head_lines: int = _MAX_HEAD_LINES) -> None:
        self.overflow_line_count = 0
        self._head_chunks: list[str] = []
        self._remaining_head_lines = max_head_lines
        self._remaining_head_characters = MAX_HEAD_CHARACTERS
        self._tails_by_label: dict[str, deque[tuple[int, str]]] = {}
        """Numbered lines by label, so that one rank's output does not evict another's tail."""
        self._log_file: IO[str] | None = None
        self._remaining_log_characters = MAX_LOG_CHARACTERS
        self._log_notice = ""

    def limit_lines(self, label: str, lines: Sequence[str]) -> str:
        """Returns the text of those `lines` that fit in the head, each prefixed with `label`."""
        lengths = accumulate(len(line) + len(label) for line in lines[: self._remaining_head_lines])
        line_count = sum(1 for _ in takewhile(self._remaining_head_characters.__ge__, lengths))
        if text := prefix_lines(label, lines[:line_count]):
            self._head_chunks.append(text)
            self._remaining_head_lines -= line_count
            self._remaining_head_characters -= len(text)
        if overflow_lines := lines[line_count:]:
            self._record_overflow(label, overflow_lines)
        return text

    def format_tail(self, max_lines: int = _MAX_TAIL_LINES) -> str:
        """Returns a truncation notice and the last lines. Requires `overflow_line_count > 0`."""
        lines_per_label = max(1, max_lines // len(self._tails_by_label))
        numbered_lines = sorted(
            line for tail in self._tails_by_label.values() for line in list(tail)[-lines_per_label:]
        )
        del numbered_lines[:-max_lines]
        self._write_log("", flush=True)
        hidden_count = self.overflow_line_count - len(numbered_lines)
        hidden_notice = f"{hidden_count:,} lines are not shown. " if hidden_count else ""
        heading = f"… {hidden_notice}{self._log_notice}"
        return "\n".join([heading, *(text for _, text in numbered_lines)])

    def close(self) -> None:
        if self._log_file:
            with suppress(OSError):
                self._log_file.close()

    def _record_overflow(self, label: str, lines: Sequence[str]) -> None:
        if not self.overflow_line_count:
            self._remaining_head_lines = 0
            self._open_log()
        self._write_log(prefix_lines(label, lines))
        self.overflow_line_count += len(lines)
        last_lines = lines[-_MAX_TAIL_LINES:]
        texts = (label + _shorten_line(line) for line in last_lines)
        tail = self._tails_by_label.setdefault(label, deque(maxlen=_MAX_TAIL_LINES))
        tail.extend(enumerate(texts, self.overflow_line_count - len(last_lines)))

    def _open_log(self) -> None:
        try:
            path = create_log_path(".log")
            self._log_file = path.open("w", encoding="utf-8", errors="backslashreplace")
        except OSError as error:
            self._log_notice = f"They could not be saved: {error}"
            return
        self._log_notice = f"All output is in {path}"
        self._write_log("".join(self._head_chunks))

    def _write_log(self, text: str, flush: bool = False) -> None:
        if not self._log_file:
            return
        try:
            self._remaining_log_characters -= self._log_file.write(redact_value(text))
            if flush:
                self._log_file.flush()
            end_reason = "at 1 GiB" if self._remaining_log_characters < 0 else ""
        except OSError as error:
            end_reason = f"early: {error}"
        if end_reason:
            self.close()
            self._log_notice = f"The log, {self._log_file.name}, ends {end_reason}"
            self._log_file = None


def create_log_path(suffix: str) -> Path:
    """Creates an empty private file in the log directory. May raise `OSError`."""
    directory = get_runs_directory().with_name("logs")
    create_directory(directory)
    return create_private_file(directory / f"{generate_run_id()}{suffix}")


def _shorten_line(line: str) -> str:
    max_length = _MAX_TAIL_LINE_CHARACTERS
    if len(line) < max_length:
        return line
    return abbreviate_text(line[:max_length] + line[-max_length:], max_length)
