"""The interfaces through which a sweep's scheduler and its trials' jobs use its search."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from nbdist.tracking.objective import Objective
from nbdist.tracking.run import Run


class Search(Protocol):
    """Selects each trial's parameters, and the trials to prune. Any thread may call it.

    Trials are numbered from 0, and trial `number` has the setting `number // repeat_count`.
    """

    sweep_id: str
    """Set before any replay or proposal."""
    trial_count: int
    """The number of settings times `repeat_count`."""
    repeat_count: int
    parameter_names: list[str]
    log_parameter_names: list[str]
    """Those that are sampled on a logarithmic scale."""
    objective: Objective | None
    is_pruning: bool
    reporting_ranks: frozenset[int]
    """The ranks within a trial that logged the objective in the latest finished trial."""

    def check_trials(self, runs: Mapping[int, Run]) -> None:
        """Raises a `ValueError` with the reason if `runs`, by number, cannot be replayed."""

    def replay_trials(self, runs: Mapping[int, Run]) -> None:
        """Takes, by number and before any proposal, the trials that are not run again."""

    def propose_params(self, number: int) -> dict[str, Any]:
        """Returns the parameters of a trial that is about to start, as its run records them."""

    def get_choices(self) -> dict[str, list[Any]]:
        """Returns the values of each list or constant. A pickled search has none."""

    def get_choice_indices(self, number: int) -> dict[str, int]:
        """Returns a proposed trial's index into each of those lists."""

    def should_prune(self, number: int, index: int, value: float) -> bool:
        """`value` is that of the trial's report `index` of the objective, counted from 0."""

    def record_trial(self, number: int, run: Run | None) -> None:
        """Takes the outcome of a proposed trial.

        Raises:
            NbdistError: The trial has finished, and no trial has logged the objective.
        """

    def close(self) -> None:
        """Ends the settings that have not had all their trials."""


class TrialPruning(NamedTuple):
    """Has `search` judge the job of trial `number`. It never leaves the supervisor's process."""

    search: Search
    number: int
