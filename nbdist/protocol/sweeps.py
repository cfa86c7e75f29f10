"""The records of a sweep: what its scheduler sends to a trial's ranks, and to its observer."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .search import Search

CODE_KEY = "the function"
"""In the payload of `engine.trials.load_code`: a function, or the text of a cell."""
CHOICES_KEY = "the space"
"""In the same payload: by parameter, the list of its values."""
SWEEP_TYPE = "nbdist_sweep"
"""The message type of a display whose content is `{"progress": SweepProgress}`."""
TRIAL_OUTPUT_TYPE = "nbdist_trial_output"
"""That of a trial's output: its `number`, the `rank` in it, the `kind` and the `content`.

The kind is the name of a stream, or the type of a display's message.
"""


@dataclass(frozen=True)
class TrialRequest:
    """The argument of `engine.trials.run_trial`."""

    cell_number: int | None
    params: dict[str, Any]
    """The parameters that were sampled from a range."""
    choice_indices: dict[str, int]
    """For each other parameter, the index of its value in the list that the ranks have loaded."""
    seed: int


@dataclass(frozen=True)
class SweepProgress:
    """The state of a sweep. It supersedes the previous one, and its size is bounded."""

    sweep_id: str
    name: str
    trial_count: int
    """Including the repeats, and the trials of the sweep that it resumes."""
    objective: str | None
    is_minimized: bool
    status_counts: Mapping[str, int] = field(default_factory=dict)
    """The number of ended trials, by their run's status."""
    running_numbers: tuple[int, ...] = ()
    best_run_ids: tuple[str, ...] = ()
    """The repeats of the best setting, the best one first."""
    parameter_names: tuple[str, ...] = ()
    log_parameter_names: tuple[str, ...] = ()
    repeat_count: int = 1
    resumed_count: int = 0
    """The number of trials that had ended before `start_time`."""
    start_time: float = field(default_factory=time.time)
    end_time: float | None = None


@dataclass(frozen=True)
class SweepPlan:
    """What a scheduler needs, besides the `JobSpec` of a trial. The ranks have loaded the code."""

    id: str
    name: str
    search: Search
    ranks_per_trial: int
    loggers: Mapping[str, Any]
    """The keywords of `start_run` that give each trial an external logger."""
    resumed_run_paths: Mapping[int, Path]
    """By number, for the trials that do not run again."""
    start_time: float = field(default_factory=time.time)

    def create_progress(self) -> SweepProgress:
        """Returns the state before any trial is counted."""
        objective = self.search.objective
        return SweepProgress(
            self.id,
            self.name,
            self.search.trial_count,
            objective.metric if objective else None,
            objective.is_minimized if objective else True,
            parameter_names=tuple(self.search.parameter_names),
            log_parameter_names=tuple(self.search.log_parameter_names),
            repeat_count=self.search.repeat_count,
            resumed_count=len(self.resumed_run_paths),
            start_time=self.start_time,
        )
