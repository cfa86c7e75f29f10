"""The trials of a sweep, as far as its observer has received them."""

import copy
import math
from array import array
from collections.abc import Iterable

from nbdist.protocol.sweeps import SweepProgress
from nbdist.tracking.outcome import RESULT_COLUMN, read_numeric_result
from nbdist.tracking.run import Run
from nbdist.tracking.summaries import compute_last_value

from .run_table import Direction, infer_direction
from .specs import MAX_LINE_COUNT, MAX_PANELS

_VALIDATION_PREFIXES = "val", "eval", "test"
_STATUS_ORDER = {"finished": 0, "pruned": 1}


class SweepTrials:
    """The latest `progress`, and the trials' runs by number. It is not thread-safe."""

    def __init__(self, progress: SweepProgress, runs: Iterable[Run] = ()) -> None:
        self.progress = progress
        self.runs: dict[int, Run] = {}
        self.revision = 0
        """The number of changes."""
        self.versions: dict[int, int] = {}
        """By trial number, the revision of its latest change."""
        self._metrics: dict[str, None] = {}  # an ordered set
        for run in runs:
            self.update_run(run)

    def set_progress(self, progress: SweepProgress) -> None:
        self.progress = progress
        self.revision += 1

    def update_run(self, run: Run) -> None:
        if position := run.sweep:
            run = _convert_result_to_metric(run)
            self.revision += 1
            self.runs[position.number], self.versions[position.number] = run, self.revision
            self._metrics |= dict.fromkeys(run.metrics)

    def get_directions(self) -> dict[str, Direction]:
        """Returns the metrics that are shown. The first is the trials' result.

        That is the objective or, without one, the first validation metric, or the first metric.
        """
        objective = self.progress.objective
        metrics = sorted(
            self._metrics,
            key=lambda name: (name != objective, not name.lower().startswith(_VALIDATION_PREFIXES)),
        )
        directions = {name: infer_direction(name) for name in metrics[:MAX_PANELS]}
        if objective in directions:
            directions[objective] = "min" if self.progress.is_minimized else "max"
        return directions

    def list_curve_metrics(self) -> list[str]:
        return [metric for metric in self.get_directions() if metric != RESULT_COLUMN]

    def compute_results(self) -> dict[int, float]:
        """Returns each trial's last value of the result's metric, or NaN, best trial first."""
        metric, direction = next(iter(self.get_directions().items()), ("", "min"))
        results = {number: compute_last_value(run, metric) for number, run in self.runs.items()}
        sign, best_ids = 1 if direction == "min" else -1, self.progress.best_run_ids

        def get_sort_key(number: int) -> tuple[bool, int, float, int]:
            run, value = self.runs[number], results[number]
            status_index = _STATUS_ORDER.get(run.status, len(_STATUS_ORDER))
            score = math.inf if math.isnan(value) else sign * value
            return run.id not in best_ids, status_index, score, number

        return {number: results[number] for number in sorted(results, key=get_sort_key)}

    def select_drawn_trials(self, ranking: list[int]) -> list[int]:
        """Of too many trials for a chart, returns the first of `ranking` and the latest."""
        best = ranking[: MAX_LINE_COUNT // 2]
        others = sorted(ranking[len(best) :], key=self.versions.__getitem__)
        return sorted(best + others[-len(best) :])


def format_trial_label(number: int) -> str:
    return f"trial {number}"


def _convert_result_to_metric(run: Run) -> Run:
    """If `run` has logged nothing but returned a number, returns a copy with that as a metric."""
    if not run.metrics and (result := read_numeric_result(run)) is not None:
        run = copy.copy(run)
        run.points = {(RESULT_COLUMN, 0): array("d", [0, run.started, result])}
    return run
