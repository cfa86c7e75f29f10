"""Validates the arguments of `run_sweep` that determine its search."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from nbdist.protocol.search import Search
from nbdist.system.arguments import parse_integer
from nbdist.tracking.objective import Objective

from .settings import SettingSearch
from .space import MAX_GRID_SIZE, Space
lazy from .study import check_study


def create_search(
    space: Mapping[str, Any],
    *,
    trial_count: int | None = None,
    minimize: str | None = None,
    maximize: str | None = None,
    prune: bool = False,
    repeat_count: int = 1,
    seed: int = 0,
    study: Any = None,
    is_detached: bool = False,
) -> Search:
    """Validates these arguments of `run_sweep`, whose `trial_count` counts settings."""
    parsed_space, objective = Space(space), _parse_objective(minimize, maximize)
    if not isinstance(prune, bool):
        raise TypeError(
            f"prune must be True or False, got {prune!r}. To select a pruner, also pass "
            "study=optuna.create_study(pruner=...)."
        )
    if prune and not objective:
        raise ValueError("pruning needs a metric to compare: pass its name as minimize or maximize")
    setting_count = _count_settings(parsed_space, trial_count, has_study=study is not None)
    search = SettingSearch(
        parsed_space,
        setting_count,
        parse_integer("repeat_count", repeat_count, minimum=1),
        objective,
        prune,
        seed,
        study,
        is_grid=trial_count is None or (study is None and setting_count == parsed_space.grid_size),
    )
    if search.uses_optuna and not find_spec("optuna"):
        raise ModuleNotFoundError(
            "a sweep that searches or prunes needs Optuna: pip install 'nbdist[optuna]'",
            name="optuna",
        )
    if study is not None:
        check_study(study, parsed_space, objective, is_detached)
    return search


def _parse_objective(minimize: object, maximize: object) -> Objective | None:
    if minimize is not None and maximize is not None:
        raise ValueError(f"pass minimize or maximize, not both: got {minimize!r} and {maximize!r}")
    name, metric = ("minimize", minimize) if maximize is None else ("maximize", maximize)
    if metric is None:
        return None
    if not isinstance(metric, str) or not metric.strip():
        raise TypeError(f"{name} must be a metric's name, such as 'val_loss', got {metric!r}")
    return Objective(metric.strip(), is_minimized=maximize is None)


def _count_settings(space: Space, trial_count: int | None, has_study: bool) -> int:
    grid_size = space.grid_size
    if trial_count is not None:
        count = parse_integer("trial_count", trial_count, minimum=1)
        return min(count, grid_size) if grid_size and not has_study else count
    if grid_size is None:
        raise ValueError(
            f"space[{space.list_intervals()[0]!r}] is a Uniform, so the sweep needs trial_count "
            "(--trial-count): the number of settings to try"
        )
    if grid_size > MAX_GRID_SIZE:
        raise ValueError(
            f"the grid has {grid_size:,} settings, and the limit is {MAX_GRID_SIZE:,}. Pass "
            "trial_count (--trial-count) to try only that many."
        )
    return grid_size
