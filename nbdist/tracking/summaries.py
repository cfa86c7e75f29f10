"""Metrics' names, last values and extremes, which a stored run has without reading its points."""

import math
from collections.abc import Collection, Iterable

import numpy as np

from .run import Run
from .series import SeriesKey, copy_point_rows
from .store.records import SeriesSummary
from .store.stored_points import StoredPoints


def list_metrics(runs: Iterable[Run]) -> list[str]:
    """Returns the names of the metrics of all `runs`, in order of appearance."""
    return list(dict.fromkeys(metric for run in runs for metric in run.metrics))


def summarize_series(run: Run, key: SeriesKey) -> SeriesSummary:
    """`point_count` includes superseded points, and the other fields do not."""
    if summary := _get_stored_summary(run, key):
        return summary
    steps, _, values = copy_point_rows(run.read_points(key)).T
    extremes = float(np.fmin.reduce(values)), float(np.fmax.reduce(values))
    point_count = len(run.points[key]) // 3
    return SeriesSummary(*key, point_count, float(steps[-1]), float(values[-1]), *extremes)


def get_last_point(run: Run, key: SeriesKey) -> tuple[float, float]:
    """Returns the step and the value."""
    if summary := _get_stored_summary(run, key):
        return summary.last_step, summary.last_value
    step, _, value = run.read_points(key)[-3:]
    return step, value


def compute_last_value(run: Run, metric: str) -> float:
    """Returns the mean over the ranks of their last values, or NaN if none logged `metric`."""
    values = [get_last_point(run, (metric, rank))[1] for rank in run.ranks(metric)]
    return compute_mean(values) if values else math.nan


def compute_mean(values: Collection[float]) -> float:
    """Propagates NaN and infinity, does not overflow, and is exact for equal values."""
    if len(set(values)) == 1:
        return next(iter(values))
    return sum(value / len(values) for value in values)


def _get_stored_summary(run: Run, key: SeriesKey) -> SeriesSummary | None:
    return run.points.get_stored_summary(key) if isinstance(run.points, StoredPoints) else None
