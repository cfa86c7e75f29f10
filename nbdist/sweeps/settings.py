"""Selects a sweep's settings, and collects the outcomes of their repeats."""

import math
import random
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from nbdist.errors import NbdistError
from nbdist.system.suggestions import format_suggestion
from nbdist.tracking.objective import Objective
from nbdist.tracking.run import Run
from nbdist.tracking.summaries import compute_mean

from .space import Point, Space
lazy from .study import StudyAdapter

_MAX_REPLAYED_REPORTS = 1024
_FIRST_PREFETCHED_INDEX = 100  # from which the sampler is slow, and loses little by one result
_PREFETCH_DELAY_SECONDS = 0.01  # so that it does not compete for the GIL with a trial's start


@dataclass
class _Setting:
    point: Point
    is_pruned: bool = False
    values: dict[int, float] = field(default_factory=dict)
    """By trial number, for the repeats that have ended."""
    run_ids: list[str] = field(default_factory=list)

    def compute_value(self) -> float:
        return compute_mean([value for _, value in sorted(self.values.items())])


class SettingSearch:
    """Implements `Search`. Optuna is told each setting once, with the mean of its repeats."""

    def __init__(
        self,
        space: Space,
        setting_count: int,
        repeat_count: int,
        objective: Objective | None,
        is_pruning: bool,
        seed: int,
        study: Any,
        is_grid: bool,
    ) -> None:
        self.sweep_id = ""
        self.trial_count = setting_count * repeat_count
        self.repeat_count, self._setting_count = repeat_count, setting_count
        self.parameter_names = space.names
        self.log_parameter_names = [
            name for name, item in space.dimensions.items() if getattr(item, "log", False)
        ]
        self.objective = objective
        self.is_pruning = is_pruning
        self.reporting_ranks = frozenset[int]()
        self._is_sampled = not is_grid and bool(objective or not space.grid_size)
        self.uses_optuna = self._is_sampled or is_pruning or study is not None
        self._space, self._seed, self._study, self._is_grid = space, seed, study, is_grid
        self._random = random.Random(seed)
        self._fallback_indices = iter(range(setting_count))
        self._settings: dict[int, _Setting] = {}
        self._used_points: set[Point] = set()
        self._next_index = 0
        self._prefetched_index = -1
        self._prefetch_timer: threading.Timer | None = None
        self._adapter: StudyAdapter | None = None
        self._pruner_error: Exception | None = None
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def check_trials(self, runs: Mapping[int, Run]) -> None:
        for number, run in runs.items():
            self._find_point(number, run)

    def replay_trials(self, runs: Mapping[int, Run]) -> None:
        last_runs = {}
        for number, run in sorted(runs.items()):
            index = number // self.repeat_count
            point = self._find_point(number, run)
            self._used_points.add(point)
            self._add_outcome(self._settings.setdefault(index, _Setting(point)), number, run)
            last_runs[index] = run
        if not (adapter := self._get_adapter()):
            return
        for index, setting in self._settings.items():
            if len(setting.values) < self.repeat_count:
                adapter.begin_setting(index, setting.point)
                continue
            value, reports = setting.compute_value(), self._read_reports(last_runs[index])
            adapter.replay_setting(
                setting.point, value, setting.is_pruned, setting.run_ids, reports
            )

    def propose_params(self, number: int) -> dict[str, Any]:
        index = number // self.repeat_count
        with self._lock:
            self._draw_settings(index)
            is_slow = self._is_sampled and not self._study and index + 1 >= _FIRST_PREFETCHED_INDEX
            if is_slow and self._prefetched_index <= index < self._setting_count - 1:
                self._prefetched_index = index + 1
                self._prefetch_timer = threading.Timer(
                    _PREFETCH_DELAY_SECONDS, self._prefetch_setting
                )
                self._prefetch_timer.start()
            return self._space.get_params(self._settings[index].point)

    def get_choices(self) -> dict[str, list[Any]]:
        return self._space.choices

    def get_choice_indices(self, number: int) -> dict[str, int]:
        return self._space.get_choice_indices(self._settings[number // self.repeat_count].point)

    def should_prune(self, number: int, index: int, value: float) -> bool:
        """Once a setting is pruned, so is each of its repeats at its next report."""
        setting_index = number // self.repeat_count
        with self._lock:
            setting = self._settings[setting_index]
            if self._adapter and not setting.is_pruned:
                try:
                    setting.is_pruned = self._adapter.should_prune(setting_index, index, value)
                except Exception as error:  # the trial's ranks are waiting for an answer
                    self._pruner_error = error
            return setting.is_pruned

    def record_trial(self, number: int, run: Run | None) -> None:
        index = number // self.repeat_count
        self._prefetch_setting()  # always before this result, so that timing does not change it
        with self._lock:
            setting = self._settings[index]
            if run and run.status == "interrupted":  # a resume runs it again
                return
            self._add_outcome(setting, number, run)
            if self._adapter and len(setting.values) == self.repeat_count:
                value = setting.compute_value()
                self._adapter.end_setting(index, value, setting.is_pruned, setting.run_ids)
            if self._pruner_error:
                raise self._pruner_error
            if self.objective and run and run.status == "finished" and not self.reporting_ranks:
                metric = self.objective.metric
                remedy = f" Call nbdist.log({metric}=...) in the trial."
                raise NbdistError(
                    f"trial {number} finished without logging the metric {metric!r}, which the "
                    f"sweep optimizes. It logged: {', '.join(run.metrics) or 'nothing'}."
                    f"{format_suggestion(metric, run.metrics) or remedy}"
                )

    def close(self) -> None:
        if self._prefetch_timer:
            self._prefetch_timer.join()
        with self._lock:
            if self._adapter:
                self._adapter.close()

    def _find_point(self, number: int, run: Run) -> Point:
        index = number // self.repeat_count
        expected = self._space.get_grid_point(index) if self._is_grid else None
        point = self._space.find_point(run.params, expected)
        if point is None:
            raise ValueError(f"its trial {number} is outside this space: {dict(run.params)}")
        if number >= self.trial_count:
            raise ValueError(f"it had more than this sweep's {self.trial_count} trials")
        return point

    def _get_adapter(self) -> StudyAdapter | None:
        """It is created in the process that runs the sweep."""
        if self.uses_optuna and not self._adapter:
            self._adapter = StudyAdapter(
                self._space,
                self.objective,
                self._study,
                self._seed,
                len(self._settings),
                self.sweep_id,
            )
        return self._adapter

    def _prefetch_setting(self) -> None:
        with self._lock:
            self._draw_settings(self._prefetched_index)

    def _draw_settings(self, last_index: int) -> None:
        """They are drawn in order, whichever thread comes first."""
        while self._next_index <= last_index:
            if self._next_index not in self._settings:
                self._settings[self._next_index] = _Setting(self._draw_point(self._next_index))
            self._next_index += 1

    def _draw_point(self, index: int) -> Point:
        """Only the user's own sampler may select a point of a grid twice."""
        adapter = self._get_adapter()
        if adapter and self._is_sampled:
            point = adapter.begin_setting(index, None)
            if self._study or not self._space.grid_size or point not in self._used_points:
                self._used_points.add(point)
                return point
            adapter.end_setting(index, math.nan, False, ())
        points = map(self._space.get_grid_point, self._iterate_grid_indices(index))
        point = next(point for point in points if point not in self._used_points)
        self._used_points.add(point)
        return adapter.begin_setting(index, point) if adapter else point

    def _iterate_grid_indices(self, index: int) -> Iterator[int]:
        """Yields the candidates for setting `index`. A resumed trial may have taken its own."""
        assert self._space.grid_size
        if self._is_grid:
            yield index
        while True:
            yield (
                next(self._fallback_indices)
                if self._is_grid
                else self._random.randrange(self._space.grid_size)
            )

    def _add_outcome(self, setting: _Setting, number: int, run: Run | None) -> None:
        setting.values[number] = math.nan
        if run and self.objective:
            setting.values[number] = self.objective.compute_value(run)
            setting.run_ids.append(run.id)
            setting.is_pruned |= run.status == "pruned"
            if ranks := run.ranks(self.objective.metric):
                self.reporting_ranks = frozenset(ranks)

    def _read_reports(self, run: Run) -> dict[int, float]:
        """Returns the objective's mean over the ranks by report index, thinned if it is long."""
        if not (self.objective and self.is_pruning):
            return {}
        metric = self.objective.metric
        series = [run.read_points((metric, rank))[2::3] for rank in run.ranks(metric)]
        count = min(map(len, series), default=0)
        stride = 1 << (count // _MAX_REPLAYED_REPORTS).bit_length()
        indices = sorted({*range(min(count, _MAX_REPLAYED_REPORTS)), *range(0, count, stride)})
        return {index: compute_mean([values[index] for values in series]) for index in indices}
