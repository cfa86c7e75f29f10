"""Interprets the carriage returns and cursor movements with which progress bars redraw."""

import re
import time

# Newline, carriage return, cursor up, and erase in line.
_CONTROL_PATTERN = re.compile(r"(\n|\r|\x1b\[1?A|\x1b\[[02]?K)")
_OVERWRITE_PATTERN = re.compile(r"\r|\x1b\[1?A")
_MAX_LIVE_ROWS = 30
_MAX_ROW_CHARACTERS = 2000


class TerminalEmulator:
    """Splits one stream of one rank into finished lines and live rows.

    A live row is a line that may still be overwritten, such as a progress bar. The partial line
    is the text below the live rows that has no newline yet.
    """

    def __init__(self) -> None:
        self.live_rows: list[str] = []
        self._cursor_row = self._cursor_column = 0
        self._partial_line_chunks: list[str] = []
        self._partial_line_start_time = 0.0
        self._has_pending_return = False

    @property
    def is_cursor_below_rows(self) -> bool:
        return self._cursor_row == len(self.live_rows)

    def is_plain_text(self, text: str) -> bool:
        """Whether `text` would be appended below the live rows, and leave them unchanged."""
        text = ("\r" * self._has_pending_return + text).removesuffix("\r").replace("\r\n", "\n")
        return self.is_cursor_below_rows and not _OVERWRITE_PATTERN.search(text)

    def feed_text(self, text: str) -> list[str]:
        """Returns the lines that `text` finishes."""
        is_plain_text = self.is_plain_text(text)
        # A trailing carriage return may be the first half of a CRLF.
        text = "\r" * self._has_pending_return + text
        self._has_pending_return = text.endswith("\r")
        text = text.removesuffix("\r").replace("\r\n", "\n")
        if is_plain_text:
            return self._append_plain_text(text)
        lines: list[str] = []
        previous_token = ""
        for token in filter(None, _CONTROL_PATTERN.split(text)):
            is_blank_line = token == previous_token == "\n"
            if is_blank_line and self.is_cursor_below_rows and self.live_rows and not lines:
                self.live_rows.append("")  # the cursor is moving down to a nested progress bar
                self._cursor_row += 1
            elif finished_lines := self._apply_token(token):
                lines += self.pop_all_rows() + finished_lines  # the rows were written first
            previous_token = token
        return lines + self._pop_oversized_rows()

    def promote_stalled_line(self, cutoff_time: float) -> list[str]:
        """Makes the partial line a live row if it began by `cutoff_time`.

        Returns the lines that this finishes.
        """
        if self._partial_line_chunks and self._partial_line_start_time <= cutoff_time:
            self._promote_partial_line()
        return self._pop_oversized_rows()

    def pop_partial_line(self) -> list[str]:
        return self._append_plain_text("\n") if self._partial_line_chunks else []

    def pop_rows_above_cursor(self) -> list[str]:
        return self._pop_rows(self._cursor_row)

    def pop_all_rows(self) -> list[str]:
        return self._pop_rows(len(self.live_rows))

    def _pop_rows(self, row_count: int) -> list[str]:
        rows, self.live_rows = self.live_rows[:row_count], self.live_rows[row_count:]
        self._cursor_row = max(0, self._cursor_row - row_count)
        return rows

    def _append_plain_text(self, text: str) -> list[str]:
        *lines, remainder = text.split("\n")
        if lines:
            lines[0] = "".join([*self._partial_line_chunks, lines[0]])
            self._partial_line_chunks = []
        if remainder:
            if not self._partial_line_chunks:
                self._partial_line_start_time = time.monotonic()
            self._partial_line_chunks.append(remainder)
        return lines

    def _apply_token(self, token: str) -> list[str]:
        """Applies one control sequence or run of text, and returns the lines that it finishes."""
        if self.is_cursor_below_rows and (
            token == "\r" or (self._partial_line_chunks and token.startswith("\x1b"))
        ):
            self._promote_partial_line()
        rows, row_index, column = self.live_rows, self._cursor_row, self._cursor_column
        if token in ("\x1b[A", "\x1b[1A"):
            self._cursor_row = max(0, row_index - 1)
        elif self.is_cursor_below_rows:
            return self._append_plain_text(token)
        elif token in ("\r", "\n"):
            self._cursor_row, self._cursor_column = row_index + (token == "\n"), 0
        elif _CONTROL_PATTERN.fullmatch(token):  # erases the whole row, or from the cursor on
            rows[row_index] = "" if token == "\x1b[2K" else rows[row_index][:column]
        else:
            row, self._cursor_column = rows[row_index], column + len(token)
            rows[row_index] = row[:column] + token + row[self._cursor_column :]
        return []

    def _promote_partial_line(self) -> None:
        self.live_rows.append("".join(self._partial_line_chunks))
        self._partial_line_chunks, self._cursor_column = [], len(self.live_rows[-1])

    def _pop_oversized_rows(self) -> list[str]:
        """Rows that are too many or too long to redraw become finished lines."""
        lines = self._pop_rows(max(0, min(len(self.live_rows) - _MAX_LIVE_ROWS, self._cursor_row)))
        for index, row in enumerate(self.live_rows):
            if len(row) > _MAX_ROW_CHARACTERS:
                lines.append(row)
                self.live_rows[index], self._cursor_column = "", 0
        return lines
