"""The table of runs that a saved notebook keeps: status, final values and parameters."""

from collections.abc import Mapping, Sequence

from nbdist.tracking.run import Run
from nbdist.tracking.summaries import compute_mean

from ..formatting import abbreviate_names, format_numbers_by_key
from .data.final_values import FINAL_VALUE_DESCRIPTION, compute_final_value
from .data.run_params import (
    format_param_titles,
    format_rounded_param_values,
    list_param_paths,
    read_flat_params,
)
from .data.specs import read_points_by_rank
from .tables import TableRow, create_legend_cell


def build_comparison_table(
    runs_by_label: Mapping[str, Run],
    metrics: Sequence[str],
    ranks: Sequence[int],
    colors: Mapping[Run, str],
) -> tuple[TableRow, list[TableRow], str]:
    """Returns the header, a row for each run with its means over `ranks`, and the caption.

    Parameters that differ between the runs come before those that do not.
    """
    runs = list(runs_by_label.values())
    params_by_run = [read_flat_params(run) for run in runs]
    param_columns = {
        path: abbreviate_names(format_rounded_param_values(params_by_run, path), 30)
        for path in list_param_paths(params_by_run)
    }
    param_paths = sorted(param_columns, key=lambda path: len(set(param_columns[path])) == 1)
    metric_columns = [_format_metric_column(runs, metric, ranks) for metric in metrics]
    columns = [*metric_columns, *(param_columns[path] for path in param_paths)]
    rows: list[TableRow] = []
    for run, label, *cells in zip(
        runs, abbreviate_names(list(runs_by_label), 44), *columns, strict=True
    ):
        label_cell = create_legend_cell(colors[run], label) if len(runs) > 1 else label
        rows.append([label_cell, run.status, str(run.world_size), *cells])
    metric_titles = [f"final {name}" for name in abbreviate_names(metrics, 34)]
    param_titles = abbreviate_names(list(format_param_titles(param_paths).values()), 40)
    header = ["run", "status", "ranks", *metric_titles, *param_titles]
    has_average = any("last" in cell for column in metric_columns for cell in column)
    return header, rows, FINAL_VALUE_DESCRIPTION if has_average else ""


def _format_metric_column(runs: Sequence[Run], metric: str, ranks: Sequence[int]) -> list[str]:
    """Each cell has the final value, followed by the last value if that differs."""
    finals, lasts = {}, {}
    for run in runs:
        if series := read_points_by_rank(run, metric, ranks).values():
            finals[run] = compute_mean([compute_final_value(points) for points in series])
            lasts[run] = compute_mean([points[-1] for points in series])
    cells = format_numbers_by_key(finals)
    for run, last_text in format_numbers_by_key(lasts).items():
        if finals[run] != lasts[run] and cells[run] != last_text:
            cells[run] += f" (last {last_text})"
    return [cells.get(run, "") for run in runs]
