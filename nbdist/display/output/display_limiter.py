"""Bounds the size of a cell's displays, and saves those that exceed it to files."""

import base64
import json
import mimetypes
from contextlib import suppress
from typing import Any

from nbdist.tracking.redaction import redact_value

from ..output_areas import MimeBundle
from .limiter import MAX_HEAD_CHARACTERS, MAX_LOG_CHARACTERS, create_log_path

_MAX_DISPLAY_CHARACTERS = 5_000_000
_MAX_TOTAL_CHARACTERS = 30_000_000
_BASE64_MIME_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")


class DisplayLimiter:
    """Tracks the size of what one cell shows."""

    def __init__(self) -> None:
        self._sizes_by_id: dict[object, int] = {}
        self._remaining_file_characters = MAX_LOG_CHARACTERS

    def reset_budget(self) -> None:
        """The cell's output has been cleared."""
        self._sizes_by_id.clear()

    def limit_data(self, data: MimeBundle, display_id: str | None) -> MimeBundle:
        """Returns `data`, or a notice if it is too large. It replaces the same `display_id`."""
        texts = {mime: _encode_value(value) for mime, value in data.items()}
        size = sum(map(len, texts.values()))
        self._sizes_by_id.pop(display_id, None)
        if (
            size <= _MAX_DISPLAY_CHARACTERS
            and size + sum(self._sizes_by_id.values()) <= _MAX_TOTAL_CHARACTERS
            and len(texts.get("text/plain", "")) <= MAX_HEAD_CHARACTERS
        ):
            self._sizes_by_id[display_id or object()] = size
            return data
        notice = f"… A display of {size:,} characters exceeds the cell's output limit."
        return {"text/plain": f"{notice} {self.save_data(data)}"}

    def save_data(self, data: MimeBundle) -> str:
        """Saves the largest representation, and returns a sentence that gives the file's path."""
        texts = {mime: _encode_value(value) for mime, value in data.items()}
        mime, text = max(texts.items(), key=lambda item: len(item[1]))
        self._remaining_file_characters -= len(text)
        if self._remaining_file_characters < 0:
            return "It was not saved, since the cell's saved displays would exceed 1 GiB."
        if mime.startswith("text/") or mime.endswith("json"):
            text = redact_value(text)
        content = text.encode(errors="backslashreplace")
        if mime in _BASE64_MIME_TYPES:
            with suppress(ValueError):
                content = base64.b64decode(content)
        try:
            path = create_log_path(mimetypes.guess_extension(mime) or ".txt")
            path.write_bytes(content)
        except OSError as error:
            return f"It could not be saved: {error}"
        return f"It is in {path}"


def _encode_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
