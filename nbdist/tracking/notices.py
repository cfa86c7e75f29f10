"""Messages from background threads to the user."""

import os
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from .redaction import redact

_queued_notices: deque[tuple[str, bool]] = deque()
_is_held = _is_deferred = False
_notice_path: Path | None = None


def is_interactive() -> bool:
    return hasattr(sys, "ps1")


def post_notice(text: str, *, is_warning: bool = True) -> None:
    """In a notebook it waits for `show_notices`, or it might appear under an earlier cell."""
    _queued_notices.append((redact(text), is_warning))
    if not (is_interactive() or _is_deferred):
        show_notices()


def show_notices() -> None:
    if _notice_path and _queued_notices:
        with suppress(OSError), open(_notice_path, "a", errors="backslashreplace") as file:
            file.writelines(f"{text}\n" for text, _ in pop_notices())
    for text, is_warning in () if _is_held else pop_notices():
        print(text, file=sys.stderr if is_warning else sys.stdout, flush=True)


def defer_notices(is_deferred: bool) -> None:
    """A terminal's live rows would erase a notice that is printed below them."""
    global _is_deferred
    _is_deferred = is_deferred
    if not is_deferred:
        show_notices()


def hold_notices() -> None:
    """Leaves all notices to `pop_notices`, in a process whose output is not displayed."""
    global _is_held
    _is_held = True


def redirect_held_notices(path: Path) -> None:
    """Appends pending and later notices to `path`, including those of exit handlers."""
    global _notice_path
    _notice_path = path
    show_notices()


def format_notice_path(path: str) -> str:
    """Makes an absolute `path` relative, unless the reader may have another working directory."""
    return path if _is_held else os.path.relpath(path)


def pop_notices() -> Iterator[tuple[str, bool]]:
    """Yields each text, and whether it is a warning."""
    with suppress(IndexError):
        while True:
            yield _queued_notices.popleft()
