"""Formats a table as plain text, or as HTML that inherits the notebook's theme."""

from collections.abc import Sequence
from html import escape
from typing import NamedTuple

from ..text_columns import format_columns
from .data.colors import TEXT_COLOR

_CONTAINER_CSS = "margin:2px 0 8px 10px;font-size:12px;overflow-x:auto"
_CELL_CSS = "padding:2px 16px 2px 0;text-align:left;white-space:pre;border:none;line-height:20px"
_HEADER_CSS = f"color:{TEXT_COLOR};font-weight:normal;border-bottom:1px solid {TEXT_COLOR}55"


class RichCell(NamedTuple):
    """A table cell with a graphic before its text. `text` is escaped, and `html_prefix` is not."""

    html_prefix: str
    text: str


type TableRow = Sequence[str | RichCell]


def create_legend_cell(color: str, text: str) -> RichCell:
    return RichCell(f'<span style="color:{color}">●</span> ', text)


def format_html_table(header: TableRow, rows: Sequence[TableRow], caption: str = "") -> str:
    head = _format_html_row(header, "th", _HEADER_CSS)
    body = "".join(_format_html_row(row, "td", "") for row in rows)
    # The classes stop MathJax from typesetting a name such as $x$.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore" style="{_CONTAINER_CSS}">'
        f'<table style="margin:0;border-collapse:collapse;font-size:12px">{head}{body}</table>'
        f'<div style="line-height:26px">{escape(caption)}</div></div>'
    )


def format_text_table(header: TableRow, rows: Sequence[TableRow], caption: str = "") -> str:
    text_rows = [[_to_rich_cell(cell).text for cell in row] for row in (header, *rows)]
    lines = format_columns(zip(*text_rows, strict=True), None)
    return "\n".join([*lines, caption]).rstrip()


def _format_html_row(row: TableRow, tag: str, css: str) -> str:
    cells = (
        f'<{tag} style="{_CELL_CSS};{css}">{html_prefix}{escape(text)}</{tag}>'
        for html_prefix, text in map(_to_rich_cell, row)
    )
    return f'<tr style="background:none">{"".join(cells)}</tr>'


def _to_rich_cell(cell: str | RichCell) -> RichCell:
    return RichCell("", cell) if isinstance(cell, str) else cell
