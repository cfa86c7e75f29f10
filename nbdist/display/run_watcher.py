"""Follows a stored run in a terminal, or as lines of text in a pipe."""

import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from nbdist.errors import NbdistError
from nbdist.tracking import listing, store
from nbdist.tracking.run import Run
from nbdist.tracking.series import copy_point_rows
from nbdist.tracking.store.claims import find_live_writer
from nbdist.tracking.store.follower import RunFollower
from nbdist.tracking.summaries import get_last_point

from .formatting import abbreviate_names, abbreviate_text, format_numbers, format_numbers_by_key
from .text_columns import format_columns, measure_text

_POLL_INTERVAL_SECONDS = 0.25
_BAR_CHARACTERS = "▁▂▃▄▅▆▇█"
_ASCII_BAR_CHARACTERS = "_.-~=+*#"
_MAX_CHART_WIDTH = 40
_MAX_LISTED_RANK_COUNT = 8
_MAX_NAME_LENGTH = 200
_PIPE_WIDTH = 200


def watch_run(text: str | None) -> int:
    """Returns the exit status: 0 if the run has finished, and 1 if it has ended otherwise."""
    run = _wait_for_run() if text is None else listing.find_run(text)
    follower = RunFollower(path := store.get_run_path(run.id))
    is_terminal = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
    view = _TerminalView() if is_terminal else _LineView()
    while True:
        try:
            has_changed, run = follower.update_run(), follower.run or run
            if run.status == "running" and not find_live_writer(run, path):
                has_changed |= follower.update_run()  # it may have ended the run and then exited
                if run.status == "running":
                    has_changed, run.status = True, "killed"
            if has_changed:
                view.show_run(run)
        except NbdistError, FileNotFoundError:
            if path.exists():
                raise
            raise NbdistError(f"the run {run.name!r} has been deleted") from None
        if run.status != "running":
            print(_describe_end(run))
            return int(run.status != "finished")
        time.sleep(_POLL_INTERVAL_SECONDS)


class _TerminalView:
    """Redraws the table in place, without changing a mode that Ctrl-C would leave set."""

    def __init__(self) -> None:
        self._lines: list[str] = []

    def show_run(self, run: Run) -> None:
        width, height = shutil.get_terminal_size()
        lines = [_format_title(run), *_format_table(run, width - 1)]
        # The cursor cannot return to a line that has scrolled off.
        if run.status == "running" and len(lines) > (max_count := max(height - 1, 2)):
            lines[max_count - 1 :] = [f"and {len(lines) - max_count + 1} more metrics"]
        lines = [_truncate_line(line, width - 1) for line in lines]
        if lines != self._lines:
            # The previous lines wrap if the terminal has become narrower.
            row_count = sum(max(1, -(-measure_text(line) // width)) for line in self._lines)
            erasure = f"\x1b[{row_count}F\x1b[J" if row_count else ""
            print(erasure + "\n".join(lines), flush=True)
            self._lines = lines


class _LineView:
    """Prints a line whenever a metric has new values, and the table at the end."""

    def __init__(self) -> None:
        self._lines: dict[str | None, str] = {}

    def show_run(self, run: Run) -> None:
        if run.status != "running":
            print(_format_title(run), *_format_table(run, _PIPE_WIDTH), sep="\n")
            return
        lines: dict[str | None, str] = {None: _format_title(run)}
        for metric in run.metrics:
            points = _get_last_points(run, metric)
            texts = format_numbers([value for _, value in points.values()])
            values = ", ".join(map("rank {}: {}".format, points, texts))
            step = max(step for step, _ in points.values())
            lines[metric] = (
                f"{abbreviate_text(metric, _MAX_NAME_LENGTH)}  step {step:.0f}  {values}"
            )
        for key, line in lines.items():
            if line != self._lines.get(key):
                print(line, flush=True)
        self._lines = lines


def _wait_for_run() -> Run:
    """Returns the newest running run, or else the newest. In an empty store, the first."""
    if not (runs := listing.runs()):
        directory = abbreviate_text(str(store.get_runs_directory()), _MAX_NAME_LENGTH)
        print(f"Waiting for a run in {directory}. Ctrl-C stops.", flush=True)
    while not runs:
        time.sleep(_POLL_INTERVAL_SECONDS)
        runs = listing.runs()
    return next((run for run in reversed(runs) if run.status == "running"), runs[-1])


def _get_last_points(run: Run, metric: str) -> dict[int, tuple[float, float]]:
    """Returns the step and the value by rank."""
    return {rank: get_last_point(run, (metric, rank)) for rank in run.ranks(metric)}


def _format_title(run: Run) -> str:
    return abbreviate_text(f"{run.status}: {run.name}  ({run.id})", 2 * _MAX_NAME_LENGTH)


def _describe_end(run: Run) -> str:
    endings = {
        "killed": "was killed: its process exited without ending the run",
        "interrupted": "was interrupted",
        "pruned": "was pruned",
    }
    return abbreviate_text(f"The run {endings.get(run.status, run.status)}.", _MAX_NAME_LENGTH)


def _format_table(run: Run, width: int) -> list[str]:
    """A row for each metric. The chart takes the width that the values leave."""
    if not (metrics := run.metrics):
        return ["No metric has been logged."]
    points = [_get_last_points(run, metric) for metric in metrics]
    columns = [
        ["metric", *abbreviate_names(metrics, max(6, width // 3))],
        ["step", *(f"{max(step for step, _ in row.values()):.0f}" for row in points)],
    ]
    values = [{rank: value for rank, (_, value) in row.items()} for row in points]
    rank_columns = list(_build_rank_columns(values))
    text_width = max(map(measure_text, format_columns(columns + rank_columns, None)))
    if len(rank_columns) > 3 and (len(rank_columns) > _MAX_LISTED_RANK_COUNT or text_width > width):
        rank_columns = list(_build_statistic_columns(values))
    lines = format_columns(columns := columns + rank_columns, width)
    if (chart_width := min(_MAX_CHART_WIDTH, width - max(map(measure_text, lines)) - 2)) < 5:
        return lines
    charts = [_format_chart(run, metric, chart_width) for metric in metrics]
    return format_columns([*columns, ["", *charts]], width)


def _build_rank_columns(values: list[dict[int, float]]) -> Iterator[list[str]]:
    texts = [format_numbers_by_key(row) for row in values]
    for rank in sorted({rank for row in values for rank in row}):
        yield [f"rank {rank}", *(row.get(rank, "-") for row in texts)]


def _build_statistic_columns(values: list[dict[int, float]]) -> Iterator[list[str]]:
    reducers: dict[str, Callable[[list[float]], Any]]
    reducers = {"median": np.median, "lowest": np.min, "highest": np.max}
    for title, reduce_values in reducers.items():
        statistics = (float(reduce_values(list(row.values()))) for row in values)
        yield [title, *(format_numbers([value])[0] for value in statistics)]


def _format_chart(run: Run, metric: str, width: int) -> str:
    """A bar for the mean of all ranks' values in each range of steps. `!` marks non-finite ones."""
    series = [copy_point_rows(run.read_points((metric, rank))) for rank in run.ranks(metric)]
    steps, _, values = np.concatenate(series).T
    step_count = steps.max() - steps.min() + 1
    bins = ((steps - steps.min()) * width / step_count).astype(int).clip(max=width - 1)
    counts = np.bincount(bins)
    means = np.bincount(bins, values / counts[bins])[counts > 0] / 2  # so that no range overflows
    finite = means[np.isfinite(means)]
    lowest, span = (finite.min(), np.ptp(finite)) if finite.size else (0, 0)
    is_constant = span <= 1e-12 * abs(lowest)  # up to rounding
    characters = _select_bar_characters()
    return "".join(
        characters[0 if is_constant else round((mean - lowest) / span * (len(characters) - 1))]
        if np.isfinite(mean)
        else "!"
        for mean in means
    )


def _select_bar_characters() -> str:
    with suppress(UnicodeEncodeError):
        _BAR_CHARACTERS.encode(sys.stdout.encoding)
        return _BAR_CHARACTERS
    return _ASCII_BAR_CHARACTERS


def _truncate_line(line: str, width: int) -> str:
    while line and measure_text(line) > width:
        line = line[:-1]
    return line
