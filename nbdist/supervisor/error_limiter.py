"""Bounds the text that an error shows. The error's `failures` still have all of it."""

_MAX_LINE_CHARACTERS = 10_000


def truncate_middle(text: str, max_length: int) -> str:
    """Keeps about `max_length` characters from both ends of `text`."""
    if len(text) <= max_length:
        return text
    kept_length = max_length // 2
    notice = f" … {len(text) - 2 * kept_length:,} characters are not shown … "
    return f"{text[:kept_length]}{notice}{text[-kept_length:]}"


def truncate_traceback(text: str, max_length: int) -> str:
    """Truncates long lines first, so that a long message does not displace the frames."""
    if len(text) <= max_length:
        return text
    lines = (truncate_middle(line, _MAX_LINE_CHARACTERS) for line in text.split("\n"))
    return truncate_middle("\n".join(lines), max_length)
