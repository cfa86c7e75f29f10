"""The kinds of media, and the names of the files that hold them."""

import hashlib
import sys
from typing import Any

from .histogram import Histogram
from .image import Image, is_figure
from .text import Text

type Media = Image | Histogram | Text
MEDIA_CLASSES: tuple[type[Media], ...] = Image, Histogram, Text
"""No file is valid for two of them, so a hash of its content identifies a value."""
_ID_DIGIT_COUNT = 13  # 52 bits, which a float64 holds exactly


def convert_to_media(value: Any) -> Media | None:
    """Returns None unless `value` is media, a figure or a PIL image."""
    pillow = sys.modules.get("PIL.Image")
    if is_figure(value) or (pillow and isinstance(value, pillow.Image)):
        return Image(value)
    return value if isinstance(value, Image | Histogram | Text) else None


def compute_media_id(data: bytes) -> float:
    """The value of a point whose file has the content `data`."""
    return float(int(hashlib.sha256(data).hexdigest()[:_ID_DIGIT_COUNT], 16))


def format_media_path(media_id: float, media_class: type[Media]) -> str:
    """Relative to the run's directory."""
    return f"media/{int(media_id):0{_ID_DIGIT_COUNT}x}{media_class.file_suffix}"
