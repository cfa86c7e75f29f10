"""Aligns columns of text, also if they have wide or combining characters."""

import unicodedata
from collections.abc import Iterable, Sequence

_COLUMN_GAP = "  "

type Column = Sequence[str]
"""A title and its cells."""


def format_columns(columns: Iterable[Column], width: int | None) -> list[str]:
    """Returns aligned lines, without the columns from the first that exceeds `width`."""
    padded_columns: list[Column] = []
    line_width = -len(_COLUMN_GAP)
    for column in columns:
        cell_widths = list(map(measure_text, column))
        column_width = max(cell_widths)
        line_width += len(_COLUMN_GAP) + column_width
        if width and line_width > width and len(padded_columns) > 1:
            break
        padded_columns.append(
            [cell + " " * (column_width - n) for cell, n in zip(column, cell_widths, strict=True)]
        )
    return [_COLUMN_GAP.join(row).rstrip() for row in zip(*padded_columns, strict=True)]


def measure_text(text: str) -> int:
    """Returns the number of terminal cells that printable `text` takes."""
    if text.isascii():
        return len(text)
    return sum(
        0 if unicodedata.combining(char) else 1 + (unicodedata.east_asian_width(char) in "WF")
        for char in text
    )
