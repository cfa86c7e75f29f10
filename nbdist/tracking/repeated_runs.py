"""The supervisor's side of a job that may be restarted: marks in its runs where attempts begin."""

import numpy as np

from .attempts import Attempt, ResumeTimes
from .deltas import RunDelta
from .registry import registry
from .run import Run
from .series import LOGGED_KINDS, SeriesId, copy_point_rows


class RepeatedRuns:
    """The runs that all attempts of one job log to.

    Args:
        default_run: The job's own run.
        open_run: The run from a `start_run` before the job.

    Attributes:
        started_runs: From `start_run` within the job, oldest first.
    """

    def __init__(self, default_run: Run, open_run: Run | None) -> None:
        self.default_run = default_run
        self.started_runs: list[Run] = []
        self._started_steps: dict[str, dict[SeriesId, float]] = {}
        self._open_run = open_run
        self._attempt_number = 0
        self._failed_runs: set[Run] = set()
        self._initial_steps = open_run.get_last_steps(LOGGED_KINDS) if open_run else {}
        self._initial_counts = {
            (run.id, series_id): _count_points(run, series_id)
            for run in self.list_runs()
            for series_id in run.list_series_ids(LOGGED_KINDS)
        }
        """Of the points from earlier jobs, which this one never replaces."""

    def list_runs(self) -> list[Run]:
        return [run for run in (self.default_run, self._open_run, *self.started_runs) if run]

    def add_started_run(self, run: Run) -> None:
        """Call it before the job's first point is merged."""
        if run not in self.list_runs():
            self.started_runs.append(run)
            self._started_steps[run.id] = run.get_last_steps(LOGGED_KINDS)

    def create_attempt(self) -> Attempt:
        headers = [run.copy_header() for run in self.started_runs]
        return Attempt(self.default_run.id, self._attempt_number, headers, self._started_steps)

    def create_continuations(self) -> tuple[Run, Run | None]:
        """Returns the default and the open run for the ranks, with the steps of the job's start."""
        default_run, open_run = (
            run and run.create_continuation(run.param_state.read_snapshot())
            for run in (self.default_run, self._open_run)
        )
        assert default_run
        default_run.previous_steps = {}
        if open_run:
            open_run.status, open_run.previous_steps = "running", self._initial_steps
        return default_run, open_run

    def begin_attempt(self) -> None:
        """The ranks of the previous attempt must have ended."""
        self._attempt_number += 1
        with registry.lock:
            self._failed_runs.clear()
            for run in self.list_runs():
                for key, kind in run.list_series_ids(LOGGED_KINDS):
                    kept_count = self._initial_counts.get((run.id, (key, kind)), 0)
                    run.record_restart(key, kept_count, kind)

    def defer_failure(self, run: Run, delta: RunDelta) -> RunDelta:
        """A survivor's `end_run` in a `finally` block must not end the run of the next attempt."""
        if delta.header.status != "failed":
            return delta
        self._failed_runs.add(run)
        return delta._replace(header=delta.header._replace(status="running"))

    def record_resumption(self, resume_times: ResumeTimes) -> None:
        """Makes the points before a loaded checkpoint final."""
        runs = {run.id: run for run in self.list_runs()}
        for (run_id, (key, kind)), timestamp in resume_times.items():
            if (run := runs.get(run_id)) and key in run.get_series_table(kind):
                times = copy_point_rows(run.read_points(key, kind))[:, 1]
                for index in np.flatnonzero(times == timestamp)[-1:]:
                    run.record_restart(key, int(index) + 1, kind)

    def finish_attempts(self) -> None:
        """Makes all points final, so that a later job's steps replace none of them."""
        with registry.lock:
            for run in self._failed_runs:
                run.status = "failed"
                registry.saver.track_run(run)
            for run in self.list_runs() if self._attempt_number else ():
                for key, kind in list(run.restarts):
                    run.record_restart(key, _count_points(run, (key, kind)), kind)
                if run.restarts:
                    registry.saver.track_run(run)


def _count_points(run: Run, series_id: SeriesId) -> int:
    return len(run.read_points(*series_id)) // 3
