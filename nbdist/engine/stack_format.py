"""Formats a stack with one line for each frame."""

import re
from collections.abc import Sequence

from nbdist.protocol import Frame

_MAX_BRIEF_FRAMES = 5
_LIBRARY_FILE_PATTERN = r"^<frozen |/lib\d*/python|-packages/"


def format_file(file: str) -> str:
    cell_match = re.fullmatch(r"<ipython-input-(\d+)-\w+>", file)
    return f"Cell In[{cell_match[1]}]" if cell_match else file


def format_frame(frame: Frame) -> str:
    file = format_file(frame.file)
    function = "" if frame.function == "<module>" else f", in {frame.function}"
    return f"{file}, line {frame.line}{function}" + (f": {frame.source}" if frame.source else "")


def format_stack(stack: Sequence[Frame]) -> str:
    return "\n".join(f"  {format_frame(frame)}" for frame in stack) or "  (outside the cell's code)"


def select_user_frames(stack: Sequence[Frame]) -> list[Frame]:
    return [frame for frame in stack if not re.search(_LIBRARY_FILE_PATTERN, frame.file)]


def format_brief_stack(stack: Sequence[Frame]) -> str:
    """Shows the first and last of the user's frames, or of the libraries' if there is none."""
    lines = format_stack(select_user_frames(stack) or stack).split("\n")
    if len(lines) > _MAX_BRIEF_FRAMES:
        lines[2:-2] = [f"  … {len(lines) - 4} more frames"]
    return "\n".join(lines)
