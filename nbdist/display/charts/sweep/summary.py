"""A sweep's progress and its best trials, as text and as HTML."""

import math
import time
from collections import defaultdict
from html import escape

from nbdist.protocol.sweeps import SweepProgress
from nbdist.tracking.summaries import compute_last_value

from ...formatting import (
    abbreviate_names,
    abbreviate_text,
    format_duration,
    format_numbers_by_key,
)
from ..data.colors import STATUS_COLORS, TEXT_COLOR
from ..data.run_params import (
    format_param_titles,
    format_rounded_param_values,
    list_param_paths,
    read_flat_params,
)
from ..data.trials import SweepTrials
from ..tables import TableRow, format_text_table

_MAX_TEXT_ROW_COUNT = 10
_MAX_METRIC_COLUMN_COUNT = 3
_MAX_ERROR_COUNT = 3
_MAX_LISTED_TRIAL_COUNT = 8
_BAR_CSS = f"display:flex;height:6px;border-radius:3px;overflow:hidden;background:{TEXT_COLOR}33"


def format_progress_text(progress: SweepProgress) -> str:
    ended_count = sum(progress.status_counts.values())
    counts = ", ".join(f"{count:,} {status}" for status, count in _count_statuses(progress).items())
    text = (
        f"{abbreviate_text(progress.name, 40)}: {ended_count:,} of {progress.trial_count:,} trials"
    )
    text += f" ({counts})" if counts else ""
    elapsed_seconds = (progress.end_time or time.time()) - progress.start_time
    if progress.end_time:
        return f"{text} in {format_duration(elapsed_seconds)}"
    if (new_count := ended_count - progress.resumed_count) <= 0:
        return text
    # On average, a running trial is half done.
    running_work = len(progress.running_numbers) / 2
    remaining_work = progress.trial_count - ended_count - running_work
    seconds = math.ceil(elapsed_seconds * remaining_work / (new_count + running_work))
    return f"{text}, about {f'{seconds} s' if seconds < 120 else format_duration(seconds)} left"


def format_progress_html(progress: SweepProgress) -> str:
    segments = "".join(
        f'<div title="{status}" style="width:{count / progress.trial_count:.2%};'
        f'background:{STATUS_COLORS[status]}"></div>'
        for status, count in _count_statuses(progress).items()
    )
    return (
        '<div class="nbdist-sweep-progress tex2jax_ignore mathjax_ignore" '
        'style="flex:1;font-size:13px;line-height:26px">'
        f'{escape(format_progress_text(progress))}<div style="{_BAR_CSS}">{segments}</div></div>'
    )


def format_sweep_text(trials: SweepTrials) -> str:
    """Returns the progress, the best trials and the errors."""
    table = format_text_table(*build_trial_table(trials, _MAX_TEXT_ROW_COUNT))
    lines = [format_progress_text(trials.progress), table, *describe_errors(trials)]
    return "\n".join(lines if trials.runs else lines[:1])


def build_trial_table(
    trials: SweepTrials, max_row_count: int
) -> tuple[TableRow, list[TableRow], str]:
    """Returns the header, a row for each of the best trials with its last values, and a caption."""
    runs = {n: trials.runs[n] for n in list(trials.compute_results())[:max_row_count]}
    progress = trials.progress
    columns = [
        ["trial", *(f"{n}{' *' * (run.id in progress.best_run_ids)}" for n, run in runs.items())],
        ["status", *(run.status for run in runs.values())],
    ]
    metrics = list(trials.get_directions())[:_MAX_METRIC_COLUMN_COUNT]
    for metric, title in zip(metrics, abbreviate_names(metrics, 30), strict=True):
        values = {
            n: compute_last_value(run, metric) for n, run in runs.items() if run.ranks(metric)
        }
        cells = format_numbers_by_key(values)
        columns.append([title, *(cells.get(number, "") for number in runs)])
    params_by_run = [read_flat_params(run) for run in runs.values()]
    paths = [
        path for path in list_param_paths(params_by_run) if path[0] in progress.parameter_names
    ]
    for path, title in format_param_titles(paths).items():
        texts = format_rounded_param_values(params_by_run, path)
        columns.append([abbreviate_text(title, 30), *abbreviate_names(texts, 30)])
    notes = []
    if progress.best_run_ids:
        mean = f"mean of {progress.repeat_count} repeats' " * (progress.repeat_count > 1)
        extreme = "lowest" if progress.is_minimized else "highest"
        notes.append(f"* The {extreme} {mean}last {abbreviate_text(progress.objective or '', 60)}.")
    if len(runs) < len(trials.runs):
        notes.append(f"{len(trials.runs) - len(runs):,} more trials are in sweep.to_pandas().")
    header, *rows = zip(*columns, strict=True)
    return header, list(rows), " ".join(notes)


def describe_errors(trials: SweepTrials) -> list[str]:
    """Returns a line for each of the first few different errors, with its trials."""
    numbers_by_error = defaultdict(list)
    for number, run in sorted(trials.runs.items()):
        if run.status == "failed":
            numbers_by_error[run.traceback.partition("\n")[0]].append(str(number))
    lines = []
    for error, numbers in list(numbers_by_error.items())[:_MAX_ERROR_COUNT]:
        listed = ", ".join(numbers[:_MAX_LISTED_TRIAL_COUNT])
        if omitted_count := len(numbers[_MAX_LISTED_TRIAL_COUNT:]):
            listed += f" and {omitted_count:,} more"
        noun = "Trials" if numbers[1:] else "Trial"
        lines.append(f"{noun} {listed} failed: {abbreviate_text(error, 300)}")
    if len(numbers_by_error) > _MAX_ERROR_COUNT:
        lines.append("Other trials' errors are in their run.traceback.")
    return lines


def _count_statuses(progress: SweepProgress) -> dict[str, int]:
    counts = {**progress.status_counts, "running": len(progress.running_numbers)}
    return {status: counts[status] for status in STATUS_COLORS if counts.get(status)}
