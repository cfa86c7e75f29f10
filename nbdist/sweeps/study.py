"""Translates between a sweep's settings and the trials of an Optuna study."""

import math
import random
from collections.abc import Collection
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
    check_distribution_compatibility,
)
from optuna.trial import TrialState

from nbdist.compat.optuna import allow_study_stop, has_persistent_storage
from nbdist.tracking.objective import Objective

from .space import Point, Space, Uniform

_RUN_IDS_ATTRIBUTE = "nbdist_run_ids"
_SWEEP_ID_ATTRIBUTE = "nbdist_sweep_id"


def check_study(study: Any, space: Space, objective: Objective | None, is_detached: bool) -> None:
    """Raises unless a sweep can add its trials to the user's `study`."""
    if not isinstance(study, optuna.Study):
        raise TypeError(f"study must come from optuna.create_study(), got {type(study).__name__}")
    if len(study.directions) > 1:
        raise ValueError(f"study must have one direction, but has {len(study.directions)}")
    direction = study.direction.name.lower()
    if objective is None:
        raise ValueError(f"study= needs a metric to optimize: pass {direction}='its name'")
    if direction != (expected := _get_direction(objective)):
        raise ValueError(
            f"the study's direction is {direction!r}, but the sweep has {expected}="
            f"{objective.metric!r}. Use optuna.create_study(direction={expected!r})."
        )
    if is_detached and not has_persistent_storage(study):
        raise ValueError(
            "a detached cluster runs the sweep in another process, so its study needs storage. "
            "Use optuna.create_study(storage='sqlite:///study.db'), or omit study=."
        )
    trials = study.get_trials(deepcopy=False)
    distributions = {name: item for trial in trials for name, item in trial.distributions.items()}
    for name in distributions.keys() & space.dimensions.keys():
        distribution = _create_distribution(space.dimensions[name])
        try:
            check_distribution_compatibility(distributions[name], distribution)
        except ValueError:
            raise ValueError(
                f"the study has {name!r} as {distributions[name]}, which Optuna cannot change to "
                f"{distribution}. Pass a new study. With resume=True, it gets the completed trials."
            ) from None


class StudyAdapter:
    """Has one Optuna trial for each setting. It is not thread-safe.

    Args:
        space: The sweep's space.
        objective: None draws settings at random.
        study: The user's study, or None for one with Optuna's default sampler and pruner.
        seed: For the sampler of that default study.
        replayed_count: The number of settings from before a resume.
        sweep_id: Marks the study's trials, so that a resume ends those of a killed process.
    """

    def __init__(
        self,
        space: Space,
        objective: Objective | None,
        study: optuna.Study | None,
        seed: int,
        replayed_count: int,
        sweep_id: str,
    ) -> None:
        # A sampler with the same seed would draw the replayed settings again.
        if study and replayed_count:
            study.sampler.reseed_rng()
        self._study = study or _create_study(objective, f"{seed} {replayed_count}")
        self._distributions = {
            name: _create_distribution(dimension) for name, dimension in space.dimensions.items()
        }
        self._trials: dict[int, optuna.Trial] = {}
        """By setting, those that are running."""
        self._reported_indices: dict[int, int] = {}
        self._recorded_run_ids = {
            run_id
            for trial in self._study.get_trials(deepcopy=False)
            if trial.state.is_finished()
            for run_id in trial.user_attrs.get(_RUN_IDS_ATTRIBUTE, ())
        }
        self._sweep_id = sweep_id
        for trial in self._study.get_trials(states=[TrialState.RUNNING]):
            if trial.user_attrs.get(_SWEEP_ID_ATTRIBUTE) == sweep_id:
                with allow_study_stop(self._study):
                    self._study.tell(trial.number, state=TrialState.FAIL)

    def begin_setting(self, index: int, point: Point | None) -> Point:
        """Returns `point`, or without one the sampler's choice."""
        if point is not None:
            if self._study.get_trials(deepcopy=False, states=[TrialState.WAITING]):
                raise ValueError(
                    "the study has enqueued trials, but this sweep's next setting is fixed by its "
                    "grid or by resume=True. Use a study without them."
                )
            self._study.enqueue_trial(self._convert_to_params(point))
        trial = self._trials[index] = self._study.ask(self._distributions)
        trial.set_user_attr(_SWEEP_ID_ATTRIBUTE, self._sweep_id)
        params = trial.params
        return tuple(
            int(distribution.to_internal_repr(params[name]))
            if not isinstance(distribution, FloatDistribution)
            else float(params[name])
            for name, distribution in self._distributions.items()
        )

    def should_prune(self, index: int, report_index: int, value: float) -> bool:
        """Of a setting's repeats, only the first to reach a report passes it to the pruner."""
        trial = self._trials.get(index)
        if trial is None or report_index <= self._reported_indices.get(index, -1):
            return False
        self._reported_indices[index] = report_index
        trial.report(value, report_index)
        return trial.should_prune()

    def end_setting(
        self, index: int, value: float, is_pruned: bool, run_ids: Collection[str]
    ) -> None:
        """A setting that is not pruned has failed if `value` is NaN."""
        if trial := self._trials.pop(index, None):
            self._reported_indices.pop(index, None)
            trial.set_user_attr(_RUN_IDS_ATTRIBUTE, list(run_ids))
            state = _get_state(value, is_pruned)
            with allow_study_stop(self._study):
                self._study.tell(trial, value if state == TrialState.COMPLETE else None, state)

    def replay_setting(
        self,
        point: Point,
        value: float,
        is_pruned: bool,
        run_ids: Collection[str],
        reports: dict[int, float],
    ) -> None:
        """Adds a setting from before a resume, unless the study already has it."""
        if not self._recorded_run_ids.issuperset(run_ids):
            state = _get_state(value, is_pruned)
            trial = optuna.trial.create_trial(
                state=state,
                value=value if state == TrialState.COMPLETE else None,
                params=self._convert_to_params(point),
                distributions=self._distributions,
                intermediate_values=reports,
                user_attrs={_RUN_IDS_ATTRIBUTE: list(run_ids)},
            )
            self._study.add_trial(trial)

    def close(self) -> None:
        for index in list(self._trials):
            self.end_setting(index, math.nan, False, ())

    def _convert_to_params(self, point: Point) -> dict[str, Any]:
        pairs = zip(self._distributions.items(), point, strict=True)
        return {name: distribution.to_external_repr(x) for (name, distribution), x in pairs}


def _get_direction(objective: Objective | None) -> Any:
    return "maximize" if objective and not objective.is_minimized else "minimize"


def _get_state(value: float, is_pruned: bool) -> TrialState:
    if is_pruned:
        return TrialState.PRUNED
    return TrialState.FAIL if math.isnan(value) else TrialState.COMPLETE


def _create_study(objective: Objective | None, seed: str) -> optuna.Study:
    """TPE accounts for running trials by default."""
    sampler_class = optuna.samplers.TPESampler if objective else optuna.samplers.RandomSampler
    sampler = sampler_class(seed=random.Random(seed).getrandbits(32))
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        return optuna.create_study(sampler=sampler, direction=_get_direction(objective))
    finally:
        optuna.logging.set_verbosity(verbosity)


def _create_distribution(dimension: Uniform | list[Any]) -> BaseDistribution:
    """Optuna stores only scalars, and finds them by equality. Other choices get distinct labels."""
    if isinstance(dimension, Uniform):
        low, high, log = dimension.low, dimension.high, dimension.log
        if dimension.integer:
            return IntDistribution(int(low), int(high), log=log)
        return FloatDistribution(float(low), float(high), log=log)
    labels = [
        value if isinstance(value, int | float | str | None) else str(value) for value in dimension
    ]
    if len(set(labels)) < len(labels):
        labels = [f"{index}: {label}" for index, label in enumerate(labels)]
    return CategoricalDistribution(labels)
