"""`Sweep`, which the events of a sweep's job keep up to date."""

from collections import Counter
from collections.abc import Callable
from typing import Any, cast

from IPython import get_ipython
lazy import pandas

from nbdist.compat.ipython import get_running_cell_number
from nbdist.errors import NbdistError
from nbdist.protocol.sweeps import SWEEP_TYPE, SweepProgress
from nbdist.supervisor.job import JobContext
from nbdist.supervisor.observer import JobObserver
from nbdist.tracking.outcome import RESULT_COLUMN, read_numeric_result
from nbdist.tracking.run import Run
from nbdist.tracking.run_hooks import hooks
from nbdist.tracking.run_list import RunList

from .background import BackgroundJob, JobSubmitter, wait_for_jobs

_last_sweep: Sweep | None = None


class Sweep:
    """The trials of one sweep. `run_sweep` and `get_last_sweep` return it.

    Attributes:
        id: Identifies its runs, as in `nbdist.runs(sweep=sweep.id)`. `resume` keeps it.
        name: The start of its runs' names.

    Example:
        >>> sweep = nbdist.run_sweep(train, {"lr": [0.1, 0.01]}, minimize="loss")
        >>> sweep.best_run.params
        {'lr': 0.1}
    """

    def __init__(self, progress: SweepProgress) -> None:
        self.id, self.name = progress.sweep_id, progress.name
        self._progress = progress
        self._runs_by_number: dict[int, Run] = {}
        self._background_jobs: list[BackgroundJob] = []
        self._cell_number = _get_cell_number()

    def __repr__(self) -> str:
        progress, runs = self._progress, self.runs
        counts = Counter[str](run.status for run in runs)
        counts["queued" if self.is_running else "not run"] = progress.trial_count - len(runs)
        text = ", ".join(f"{count} {status}" for status, count in counts.items() if count > 0)
        if progress.best_run_ids:
            text += f"; best {progress.objective} with {self.best_run.params}"
        return f"<Sweep {self.name!r}: {text}>"

    def _ipython_display_(self) -> None:
        if self._cell_number == _get_cell_number():  # the cell that runs it already shows it
            print(repr(self))
        else:
            hooks.display_sweep(self._progress, self.runs)

    @property
    def is_running(self) -> bool:
        """Whether this process follows the sweep in the background, and has not seen its end."""
        return not all(job.wait_until_finished() for job in self._background_jobs)

    @property
    def runs(self) -> RunList:
        """The run of each trial that has started, in trial order."""
        return RunList(run for _, run in sorted(self._runs_by_number.copy().items()))

    @property
    def best_run(self) -> Run:
        """The best finished trial so far. With repeats, the best of the setting with the best mean.

        Raises:
            NbdistError: The sweep has no objective, or no trial has a value of it.
        """
        progress = self._progress
        if not progress.objective:
            raise NbdistError(
                "best_run needs a sweep with minimize= or maximize=. For this one, call "
                "sweep.runs.find_best_run(minimize=METRIC)."
            )
        for run in self.runs:
            if run.id in progress.best_run_ids[:1]:
                return run
        raise NbdistError(
            f"no finished trial of {self!r} has a value of {progress.objective!r} other than NaN"
        )

    def to_pandas(self) -> pandas.DataFrame:
        """Returns the columns of `runs.to_pandas()`, indexed by the trial's number.

        Results that are numbers are in the column "run.result".

        Example:
            >>> sweep.to_pandas().groupby("lr")["loss"].mean()
        """
        runs = dict(sorted(self._runs_by_number.copy().items()))
        table = RunList(runs.values()).to_pandas()
        results = list(map(read_numeric_result, runs.values()))
        if any(result is not None for result in results):
            table[RESULT_COLUMN] = results
        last_columns = ["name", "id", "started", "world_size"]  # the index names a trial already
        table = table[[*table.columns.drop(last_columns), *last_columns]]
        return table.set_axis(pandas.Index(list(runs), dtype=int, name="trial"))

    def wait(self) -> None:
        """Waits for a background sweep, and raises the error that ended it, if any.

        Example:
            >>> sweep = nbdist.run_sweep(train, space, background=True)
            >>> sweep.wait()
        """
        wait_for_jobs(self._background_jobs)

    def _follow_job(self, submit_job: JobSubmitter, context: JobContext) -> Callable[[], object]:
        """Submits the sweep's job, and makes this the last sweep."""
        global _last_sweep
        observer = cast("JobObserver", _SweepObserver(self, context.observer))
        wait_for_job = submit_job(context._replace(observer=observer))
        _last_sweep = self
        return wait_for_job


class _SweepObserver:
    """Updates `sweep`, and passes all events on to `target`."""

    def __init__(self, sweep: Sweep, target: JobObserver) -> None:
        self._sweep, self._target = sweep, target

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)

    def on_display(self, rank: int, message_type: str, content: dict[str, Any], /) -> None:
        if message_type == SWEEP_TYPE:
            self._sweep._progress = content["progress"]
        self._target.on_display(rank, message_type, content)

    def on_run_updated(self, run: Run) -> None:
        if run.sweep and run.sweep.id == self._sweep.id:
            self._sweep._runs_by_number[run.sweep.number] = run
        self._target.on_run_updated(run)


def _get_cell_number() -> int | None:
    return get_running_cell_number(shell) if (shell := get_ipython()) else None


def get_last_sweep() -> Sweep | None:
    """Finds the latest sweep of this kernel or script, even if it failed or was stopped.

    Attaching to a detached cluster makes that cluster's running or unreported sweep the latest.

    Returns:
        That sweep, or None if there is none.

    Example:
        >>> nbdist.get_last_sweep().to_pandas()
    """
    return _last_sweep
