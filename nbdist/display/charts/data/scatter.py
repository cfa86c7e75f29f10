"""The scatter plots of a sweep: its trials' results against each parameter."""

import math
import statistics
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ...formatting import abbreviate_names
from .run_params import FlatParams, find_differing_params, format_param_titles, format_param_values
from .series import MAX_MAGNITUDE
from .specs import MAX_PANELS
from .trials import SweepTrials

_MIN_LOG_RATIO = 8
_MAX_CATEGORY_LENGTH = 16
_PLOTTED_STATUSES = "finished", "pruned", "failed", "killed"


class ScatterAxis(NamedTuple):
    """A parameter or the result, with a value for each point, which is None if it has none."""

    title: str
    values: list[float | None]
    is_log: bool = False
    categories: list[str] | None = None
    """If the axis is categorical, the labels that `values` index."""


class ScatterSpec(NamedTuple):
    """A point for each trial that has ended, and a plot for each of `params`."""

    numbers: list[int]
    kinds: list[str]
    """Each is "best", or the trial's status."""
    result: ScatterAxis
    params: list[ScatterAxis]


def build_scatter_spec(
    trials: SweepTrials, results: Mapping[int, float], params: Mapping[int, FlatParams]
) -> ScatterSpec:
    """`results` and `params` are by trial number. The last point is drawn on top."""
    runs = {n: trials.runs[n] for n in reversed(list(results))}
    runs = {number: run for number, run in runs.items() if run.status in _PLOTTED_STATUSES}
    best_ids, names = trials.progress.best_run_ids, trials.progress.parameter_names
    kinds = ["best" if run.id in best_ids else run.status for run in runs.values()]
    values = [
        results[number] if run.status != "failed" and _is_number(results[number]) else None
        for number, run in runs.items()
    ]
    metric = next(iter(trials.get_directions()), None)
    params_by_run = [params[number] for number in runs] if metric else []
    paths = [path for path in find_differing_params(params_by_run) if path[0] in names]
    axes = [
        _build_param_axis(
            title,
            [item.get(path) for item in params_by_run],
            format_param_values(params_by_run, path),
            path[0] in trials.progress.log_parameter_names,
        )
        for path, title in format_param_titles(paths[:MAX_PANELS]).items()
    ]
    result = ScatterAxis(metric or "", values, _is_log_distributed(values))
    return ScatterSpec(list(runs), kinds, result, axes)


def _build_param_axis(title: str, values: list[Any], texts: list[str], is_log: bool) -> ScatterAxis:
    if all(map(_is_number, values)) and len(set(values)) > 2:
        return ScatterAxis(title, values, is_log or _is_log_distributed(values))
    keys = {
        text: (0, value, "") if _is_number(value) else (1, 0, text)
        for text, value in zip(texts, values, strict=True)
    }
    indices = {text: index for index, text in enumerate(sorted(keys, key=keys.__getitem__))}
    categories = abbreviate_names(list(indices), _MAX_CATEGORY_LENGTH)
    return ScatterAxis(title, [indices[text] for text in texts], categories=categories)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and type(value) is not bool and abs(value) < MAX_MAGNITUDE


def _is_log_distributed(values: Iterable[float | None]) -> bool:
    """Whether a log scale has the median of `values` nearer to its middle than a linear one."""
    numbers = sorted({value for value in values if value is not None})
    if len(numbers) < 3 or numbers[0] <= 0 or numbers[-1] < _MIN_LOG_RATIO * numbers[0]:
        return False

    def measure_skew(coordinates: list[float]) -> float:
        low, high = coordinates[0], coordinates[-1]
        return abs((statistics.median(coordinates) - low) / (high - low) - 0.5)

    return measure_skew(list(map(math.log, numbers))) < measure_skew(numbers)
