"""A list of runs as a text table, for `nbdist runs` and a notebook."""

import time
from collections.abc import Mapping, Sequence

from nbdist.tracking.run import Run
from nbdist.tracking.summaries import compute_last_value, list_metrics

from .charts.data.run_params import (
    find_differing_params,
    format_param_titles,
    format_rounded_param_values,
    read_flat_params,
)
from .formatting import abbreviate_names, abbreviate_text, format_numbers
from .text_columns import Column, format_columns

_NOTEBOOK_WIDTH = 110
_NOTEBOOK_ROW_COUNT = 40
_MAX_NAME_LENGTH = 32
_MAX_CELL_LENGTH = 20
_MAX_VALUE_COLUMN_COUNT = 20  # of metrics, and of parameters


def format_notebook_table(runs: Sequence[Run]) -> str:
    """Shows the last runs, with their indices in `runs`."""
    if not runs:
        return "[]"
    indices = range(len(runs))[-_NOTEBOOK_ROW_COUNT:]
    table = format_run_table({f"[{index}]": runs[index] for index in indices}, _NOTEBOOK_WIDTH)
    return f"({indices[0]:,} earlier runs are not shown)\n" * (indices[0] > 0) + table


def format_run_table(runs_by_number: Mapping[str, Run], width: int | None) -> str:
    """Has the last values and the parameters that differ, in the columns that fit `width`."""
    runs = list(runs_by_number.values())
    names = [str(run.name) for run in runs]
    name_length = min(_MAX_NAME_LENGTH, max(8, width - 20)) if width else _MAX_NAME_LENGTH
    columns = [
        ["#", *runs_by_number],
        ["NAME", *abbreviate_names(names, name_length if width else 1000)],
        ["STATUS", *(abbreviate_text(run.status, _MAX_CELL_LENGTH) for run in runs)],
        ["STARTED", *(time.strftime("%F %R", time.localtime(run.started)) for run in runs)],
        # A terminal gets the random end of each id, which identifies it too.
        ["ID", *(abbreviate_text(run.id[-8:] if width else run.id, 255) for run in runs)],
        *_build_metric_columns(runs),
        *_build_param_columns(runs),
        ["RANKS", *(str(run.world_size) for run in runs)],
    ]
    return "\n".join(format_columns(columns, width))


def _build_metric_columns(runs: Sequence[Run]) -> list[Column]:
    """The newest runs' metrics come first."""
    metrics = list_metrics(reversed(runs))[:_MAX_VALUE_COLUMN_COUNT]
    columns: list[Column] = []
    for metric, title in zip(metrics, abbreviate_names(metrics, _MAX_CELL_LENGTH), strict=True):
        values = {run: compute_last_value(run, metric) for run in runs if run.ranks(metric)}
        cells = {run: format_numbers([value])[0] for run, value in values.items()}
        columns.append([title, *(cells.get(run, "-") for run in runs)])
    return columns


def _build_param_columns(runs: Sequence[Run]) -> list[Column]:
    """The newest runs' parameters come first."""
    params_by_run = [read_flat_params(run) for run in runs]
    paths = find_differing_params(params_by_run[::-1]) if runs[1:] else list(params_by_run[0])
    columns: list[Column] = []
    for path, title in format_param_titles(paths[:_MAX_VALUE_COLUMN_COUNT]).items():
        texts = title, *format_rounded_param_values(params_by_run, path)
        columns.append([abbreviate_text(text or "-", _MAX_CELL_LENGTH) for text in texts])
    return columns
