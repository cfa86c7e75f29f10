"""`nbdist.Text`."""

import re
from typing import Any, Self

from ..redaction import redact, redact_value

MAX_TEXT_LENGTH = 10_000_000
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Text:
    """Plain text for `nbdist.log`, which stores it with `<hidden>` in place of its secrets.

    Args:
        text: At most 10,000,000 characters.

    Attributes:
        text: The text, which `str` also returns.

    Example:
        nbdist.log(reply=nbdist.Text(tokenizer.decode(tokens)), step=step)
    """

    file_suffix = ".txt"

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(
                f"Text needs a str, got {type(text).__name__}. "
                "Convert it first, as with str(value) or '\\n'.join(lines)."
            )
        if len(text) > MAX_TEXT_LENGTH:
            raise ValueError(
                f"a Text is limited to {MAX_TEXT_LENGTH:,} characters, got {len(text):,}. "
                "Save it to a file and call nbdist.log_artifact(path)."
            )
        self.text = text.encode(errors="backslashreplace").decode()  # for a lone surrogate

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        text = cls.__new__(cls)
        text.text = data.decode()
        return text

    def to_bytes(self) -> bytes:
        """The text may be source code or output, whose secrets are found by different rules."""
        return redact(redact_value(self.text)).encode()

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"Text({self.text!r})"

    def _repr_pretty_(self, printer: Any, _is_cycle: bool) -> None:
        printer.text(_CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], self.text))
