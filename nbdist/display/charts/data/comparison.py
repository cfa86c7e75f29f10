"""The panels that compare runs, with a line for each run or for each group of runs."""

from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from nbdist.tracking.run import Run

from .colors import get_rank_color, get_run_color
from .run_params import (
    find_differing_params,
    format_param_titles,
    group_by_params,
    is_seed_param,
    list_param_paths,
    read_flat_params,
)
from .specs import (
    LineSpec,
    PanelSpec,
    RunPoints,
    build_run_panels,
    build_system_panels,
    get_time_origin,
    read_points_by_rank,
)

type GroupBy = bool | Sequence[str]
"""Names of parameters. True stands for all that differ but the seed, and False for no groups."""


class RunGroup(NamedTuple):
    """The runs of one line."""

    label: str
    color: str
    runs: Sequence[Run]


class Grouping(NamedTuple):
    """`options` are the parameters that differ or that group, and `value` those that group."""

    groups: list[RunGroup]
    options: list[str]
    value: list[str] | None


def group_runs(runs_by_label: Mapping[str, Run], group_by: GroupBy) -> Grouping:
    """Returns the groups that agree in the parameters `group_by`, or one for each run."""
    runs = list(runs_by_label.values())
    params_by_run = [read_flat_params(run) for run in runs]
    titles = format_param_titles(list_param_paths(params_by_run))
    differing_paths = find_differing_params(params_by_run)
    if isinstance(group_by, bool):
        paths = [path for path in differing_paths if not is_seed_param(path)]
    else:
        paths = [path for path, title in titles.items() if title in group_by]
    options = [titles[path] for path in dict.fromkeys([*differing_paths, *paths])]
    if group_by is False:
        groups = [
            RunGroup(label, get_run_color(run.id), [run]) for label, run in runs_by_label.items()
        ]
        return Grouping(groups, options, None)
    indices_by_label = group_by_params(params_by_run, {path: titles[path] for path in paths})
    groups = [
        RunGroup(
            f"{label} ({len(indices)} {'run' if len(indices) == 1 else 'runs'})",
            get_rank_color(group_index),
            [runs[index] for index in indices],
        )
        for group_index, (label, indices) in enumerate(indices_by_label.items())
    ]
    return Grouping(groups, options, [titles[path] for path in paths])


def build_comparison_panels(
    groups: Sequence[RunGroup], metrics: Sequence[str], ranks: Collection[int] | None = None
) -> list[PanelSpec]:
    """Returns a panel for each metric. A single run is drawn by rank, with its system series."""
    runs = [run for group in groups for run in group.runs]
    if len(runs) == 1:
        return [*build_run_panels(runs[0], metrics, ranks), *build_system_panels(runs[0], ranks)]
    # This reads each stored run's first metric, during half of which the GIL is released.
    with ThreadPoolExecutor(2) as executor:
        time_origins = dict(zip(runs, executor.map(get_time_origin, runs), strict=True))
    panels = []
    for metric in metrics:
        lines = [build_group_line(group, metric, ranks, time_origins) for group in groups]
        panels.append(PanelSpec(metric, [line for line in lines if line]))
    return panels


def build_group_line(
    group: RunGroup, metric: str, ranks: Collection[int] | None, time_origins: Mapping[Run, float]
) -> LineSpec | None:
    """Returns None if none of `ranks`, which are all by default, has logged `metric`."""
    members = []
    for run in group.runs:
        if series := list(read_points_by_rank(run, metric, ranks).values()):
            members.append(RunPoints(series, time_origins[run]))
    return LineSpec(group.label, group.color, members) if members else None


def label_runs(runs: Sequence[Run]) -> dict[Run, str]:
    """The numbers are those of the table's rows, and make the labels unique."""
    return {run: f"#{number} {run.name}" for number, run in enumerate(runs, 1)}


def describe_selection(groups: Sequence[RunGroup]) -> list[dict[str, str]]:
    """Returns a `SelectedRun` for each run, as in `frontend/src/dashboard/types.ts`."""
    return [
        {"id": run.id, "label": group.label, "color": group.color}
        for group in groups
        for run in group.runs
    ]
