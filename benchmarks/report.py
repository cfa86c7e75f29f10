"""Prints results as Markdown tables."""

from collections.abc import Iterable, Sequence


def format_number(value: float) -> str:
    """Three significant digits, or all integer digits from 100 up."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    print(f"\n{title}\n")
    for row in table:
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        print("|", " | ".join(cells), "|", flush=True)
