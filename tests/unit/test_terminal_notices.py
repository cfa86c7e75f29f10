"""What a terminal shows around its live rows, and after Ctrl-C."""

import sys

from nbdist.display.output.terminal import TerminalObserver
from nbdist.supervisor.failures import Interrupt
from nbdist.tracking.notices import post_notice


def test_live_rows_do_not_erase_a_notice(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    observer = TerminalObserver(False, [0])
    observer._draw_floating_rows("progress")
    post_notice("notice")
    observer.close()
    assert capsys.readouterr().err.endswith("progress\n\x1b[1A\x1b[Jnotice\n")


def test_interrupt_has_a_readable_message():
    assert str(Interrupt({}, "advice")) == "KeyboardInterrupt\nadvice"
