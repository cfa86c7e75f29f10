"""Formats an exception on a rank, without the frames of nbdist and IPython."""

from traceback import extract_tb, format_tb
from types import FrameType, TracebackType
from typing import Any

from nbdist.errors import Failure, TrialPruned
from nbdist.protocol import Frame

from .stack_format import format_brief_stack

INTERNAL_PACKAGES = ("nbdist", "IPython", "ipykernel", "contextlib", "bdb", "pdb")


def get_frame_package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_internal_frame(frame: FrameType) -> bool:
    return get_frame_package(frame) in INTERNAL_PACKAGES


def describe_failure(error: BaseException, shell: Any) -> Failure:
    if isinstance(error, TrialPruned):  # which is never shown
        return Failure(TrialPruned.__name__, "")
    frames = filter_user_frames(error.__traceback__)
    name, message = type(error).__name__, "(unprintable)"
    try:
        message = str(error)
        _filter_linked_tracebacks(error)
        if isinstance(error, KeyboardInterrupt):
            lines = [format_brief_stack(_extract_stack(frames))]
        elif isinstance(error, SyntaxError) and not frames:
            lines = shell.SyntaxTB.structured_traceback(type(error), error, [])
        elif frames:
            lines = shell.InteractiveTB.structured_traceback(
                type(error), error, frames, tb_offset=0
            )
        else:
            lines = shell.InteractiveTB.get_exception_only(type(error), error)
        return Failure(name, message, "\n".join(lines).rstrip())
    except Exception:  # a result must be sent even if `error` cannot be formatted
        return Failure(name, message, "".join([*format_tb(frames), f"{name}: {message}"]))


def filter_user_frames(traceback: TracebackType | None) -> TracebackType | None:
    """Returns a copy of `traceback` without the frames of `INTERNAL_PACKAGES`."""
    entries = []
    while traceback:
        entries.append(traceback)
        traceback = traceback.tb_next
    filtered = None
    for entry in reversed(entries):
        if not is_internal_frame(entry.tb_frame):
            filtered = TracebackType(filtered, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return filtered


def _extract_stack(traceback: TracebackType | None) -> list[Frame]:
    return [Frame(f.filename, f.lineno or 0, f.name, f.line or "") for f in extract_tb(traceback)]


def _filter_linked_tracebacks(error: BaseException) -> None:
    """Removes the internal frames from the causes and contexts that are shown with `error`."""
    seen_ids = {id(error)}
    while (link := error.__cause__ or error.__context__) and id(link) not in seen_ids:
        seen_ids.add(id(link))
        error = link.with_traceback(filter_user_frames(link.__traceback__))
