"""Displays a job on stdout and stderr, for a terminal shell or a script."""

import shutil
import sys
import threading
from collections.abc import Sequence

from nbdist.tracking.notices import defer_notices

from .live_rows import prefix_lines
from .observer import OutputObserver


class TerminalObserver(OutputObserver):
    """Prints a job's output. Live rows are redrawn in place if stderr is a terminal."""

    def __init__(self, plot: bool, ranks: Sequence[int]) -> None:
        super().__init__(plot, ranks)
        self._drawn_row_count = 0
        """The live rows on the screen, which the next output must erase first."""

    def _write_lines(self, stream_name: str, label: str, lines: Sequence[str]) -> None:
        self._erase_live_rows()
        print(prefix_lines(label, lines), end="", file=getattr(sys, stream_name), flush=True)

    def _draw_floating_rows(self, text: str) -> None:
        self._erase_live_rows()
        if text and self._has_live_rows():
            width, height = shutil.get_terminal_size()
            rows = [row[: width - 1] for row in text.split("\n")[: height - 1]]
            defer_notices(True)
            self._write_lines("stderr", "", rows)
            self._drawn_row_count = len(rows)

    def _has_live_rows(self) -> bool:
        # A background job's thread must not move the cursor, which the prompt is using.
        return sys.stderr.isatty() and threading.current_thread() is threading.main_thread()

    def _erase_live_rows(self) -> None:
        if self._drawn_row_count:  # cursor up, then erase to the end of the screen
            print(f"\x1b[{self._drawn_row_count}A\x1b[J", end="", file=sys.stderr, flush=True)
            self._drawn_row_count = 0
            defer_notices(False)
