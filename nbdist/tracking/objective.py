"""What a sweep optimizes: a trial's value, and the setting with the best mean of them."""

import math
from typing import NamedTuple

from .run import Run
from .summaries import compute_last_value, compute_mean


class Objective(NamedTuple):
    """A metric, and whether its lower values are the better ones."""

    metric: str
    is_minimized: bool

    def compute_value(self, run: Run) -> float:
        """Returns the value that `find_best_run` compares, or NaN unless `run` has finished."""
        return compute_last_value(run, self.metric) if run.status == "finished" else math.nan


class BestSettingTracker:
    """Finds the setting whose repeats have the best mean. Of equals, the first setting wins.

    A setting competes only if each of its repeats has finished with a value that is not NaN.
    """

    def __init__(self, objective: Objective, repeat_count: int) -> None:
        self.best_runs: list[Run] = []
        """The best setting's repeats, best first. Empty while no setting competes."""
        self._objective = objective
        self._repeat_count = repeat_count
        self._best_key = math.inf, math.inf
        self._repeats_by_setting: dict[int, dict[int, tuple[float, Run]]] = {}

    def add_trial(self, number: int, run: Run) -> None:
        """Trial `number` is a repeat of the setting `number // repeat_count`."""
        value, index = self._objective.compute_value(run), number // self._repeat_count
        repeats = self._repeats_by_setting.setdefault(index, {})
        repeats[number] = value if self._objective.is_minimized else -value, run
        if len(repeats) < self._repeat_count:
            return
        entries = [entry for _, entry in sorted(self._repeats_by_setting.pop(index).items())]
        mean = compute_mean([cost for cost, _ in entries])
        if not math.isnan(mean) and (mean, index) < self._best_key:
            self._best_key = mean, index
            self.best_runs = [run for _, run in sorted(entries, key=lambda entry: entry[0])]
