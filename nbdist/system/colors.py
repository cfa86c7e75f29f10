"""The ANSI colors of error messages and tracebacks."""

import re

RED, RESET = "\x1b[31m", "\x1b[0m"


def remove_colors(text: str) -> str:
    return re.sub(r"\x1b\[[\d;]*m", "", text)
