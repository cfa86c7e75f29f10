"""What a chart shows: its panels, their lines, and the points behind each line."""

from array import array
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nbdist.tracking.run import Run
from nbdist.tracking.series import copy_point_rows
from nbdist.tracking.system_series import SYSTEM_UNITS

from .colors import GOLDEN_RATIO, TEXT_COLOR, get_rank_color
from .series import MAX_MAGNITUDE, TIME_COLUMN, Series

MAX_PANELS = 24
MAX_LINE_COUNT = 200
_MAX_RANK_LINES = 8
_OUTLIER_SAMPLE_COUNT = 200
_MAX_OUTLIERS = 3
_OUTLIER_FACTOR = 4  # times the ranks' median distance from the median curve


class RunPoints(NamedTuple):
    """One run's points of one metric: flat triples for each rank, and the time that counts as 0."""

    series: Sequence[array[float]]
    time_origin: float


class LineSpec(NamedTuple):
    """The mean of one run's ranks, or of several runs' means, in a band over those."""

    label: str
    """Unique in its panel. It identifies the line across panels."""
    color: str
    runs: Sequence[RunPoints]


class PanelSpec(NamedTuple):
    """A system panel is always drawn over time, in a section of its own."""

    title: str
    lines: Sequence[LineSpec]
    unit: str = ""
    is_system: bool = False


def get_time_origin(run: Run) -> float:
    """Returns the time of the run's first point, which is one of its first metric."""
    keys = [(name, rank) for name in run.metrics[:1] for rank in run.ranks(name)]
    return min((run.points[key][TIME_COLUMN] for key in keys), default=run.started)


def read_points_by_rank(
    run: Run, metric: str, ranks: Collection[int] | None
) -> dict[int, array[float]]:
    """Omits those of `ranks` that have not logged `metric`. None selects all ranks."""
    selected_ranks = [rank for rank in run.ranks(metric) if ranks is None or rank in ranks]
    return {rank: run.read_points((metric, rank)) for rank in selected_ranks}


def build_run_panels(
    run: Run, metrics: Sequence[str] | None = None, ranks: Collection[int] | None = None
) -> list[PanelSpec]:
    """Returns a panel for each of `metrics`, by default the first `MAX_PANELS`, drawn by rank."""
    time_origin, panels = get_time_origin(run), []
    for metric in run.metrics[:MAX_PANELS] if metrics is None else metrics:
        points_by_rank = read_points_by_rank(run, metric, ranks)
        panels.append(PanelSpec(metric, _build_rank_lines(points_by_rank, time_origin)))
    return panels


def build_system_panels(run: Run, ranks: Collection[int] | None = None) -> list[PanelSpec]:
    """Returns a panel for each system series that `run` has, drawn by rank."""
    time_origin, panels = get_time_origin(run), []
    keys = sorted(key for key in list(run.system_points) if ranks is None or key[1] in ranks)
    for name, unit in SYSTEM_UNITS.items():
        if points_by_rank := {key[1]: run.system_points[key] for key in keys if key[0] == name}:
            lines = _build_rank_lines(points_by_rank, time_origin)
            panels.append(PanelSpec(name, lines, unit, is_system=True))
    return panels


def _build_rank_lines(
    points_by_rank: Mapping[int, array[float]], time_origin: float
) -> list[LineSpec]:
    """Returns a line for each rank or, for many ranks, their mean and a few outliers."""
    lines, line_ranks = [], list(points_by_rank)
    if len(points_by_rank) > _MAX_RANK_LINES:
        line_ranks = _find_outlier_ranks(points_by_rank)
        inliers = [points for rank, points in points_by_rank.items() if rank not in line_ranks]
        lines = [LineSpec(f"mean of {len(inliers)}", TEXT_COLOR, [RunPoints(inliers, time_origin)])]
    for rank in line_ranks:
        run_points = RunPoints([points_by_rank[rank]], time_origin)
        lines.append(LineSpec(f"rank {rank}", get_rank_color(rank), [run_points]))
    return lines


def _find_outlier_ranks(points_by_rank: Mapping[int, array[float]]) -> list[int]:
    """Returns a few ranks that have diverged, or are far from the median of all ranks."""
    longest = Series(copy_point_rows(max(points_by_rank.values(), key=len)))
    # A fixed stride would sample one phase of a periodic series.
    fractions = np.sort(np.arange(_OUTLIER_SAMPLE_COUNT) * GOLDEN_RATIO % 1)
    positions = longest.get_positions((fractions * len(longest.steps)).astype(np.intp))
    all_series = (Series(copy_point_rows(points)) for points in points_by_rank.values())
    values = np.array(
        [
            series.locate_positions(positions).sample_points(series.read_finite_values)
            for series in all_series
        ]
    )
    # NaN sorts last. This is several times as fast as `np.nanmedian`.
    middles = (np.isfinite(values).sum(axis=0) - [[1], [0]]) // 2
    deviations = abs(values - np.take_along_axis(np.sort(values, axis=0), middles, 0).mean(axis=0))
    distances = np.nansum(deviations, axis=1) / np.isfinite(deviations).sum(axis=1).clip(min=1)
    threshold, ranks = _OUTLIER_FACTOR * np.median(distances), list(points_by_rank)
    # A rank whose last value is not finite has diverged.
    distances[[not abs(points[-1]) < MAX_MAGNITUDE for points in points_by_rank.values()]] = np.inf
    farthest_indices = np.argsort(-distances, kind="stable")[:_MAX_OUTLIERS]
    return sorted(ranks[index] for index in farthest_indices if distances[index] > threshold)
