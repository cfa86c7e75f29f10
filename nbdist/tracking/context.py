"""Selects the run that this process's `log` calls go to."""

import os
from array import array
from collections.abc import Callable, Collection

from .activity_tracker import ActivityTracker
from .run import Run


class LoggingContext:
    """The current runs of a process. On a cluster's rank, every job sets them anew."""

    def __init__(self, is_fork: bool = False) -> None:
        self.is_fork = is_fork
        self.open_run: Run | None = None
        """The run from `start_run`, until it ends."""
        self.default_run: Run | None = None
        """The run of the cell or script. It is registered only once something is logged to it."""
        self.series_cache: dict[str, array[float]] = {}
        """By metric, the series that `log` appends to. It is reset when the run changes."""
        self.logged_run: Run | None = None
        """The latest run that this process has logged to. A kernel resets it after each cell."""
        self.activity_tracker: ActivityTracker | None = None
        self.forward_run: Callable[[Run], None] | None = None
        """On a cluster's rank, takes each new run, which the kernel then saves."""
        self.on_log: Callable[[Collection[str]], None] | None = None
        """In a trial that may be pruned, takes the names of each `log` call's numbers."""

    @property
    def current_run(self) -> Run | None:
        """The run that `log` appends to. `default_run` may not have been registered yet."""
        return self.open_run or self.default_run

    def select_runs(self, default_run: Run | None, open_run: Run | None) -> None:
        self.default_run, self.open_run = default_run, open_run
        self.series_cache = {}
        if self.activity_tracker:
            self.activity_tracker.switch_run(open_run or default_run)

    def deselect_ended_runs(self) -> None:
        runs = self.default_run, self.open_run
        self.select_runs(*(run if run and run.status == "running" else None for run in runs))


context = LoggingContext()
os.register_at_fork(after_in_child=lambda: LoggingContext.__init__(context, is_fork=True))


def is_cluster_rank() -> bool:
    """Whether this process is a rank of a `Cluster`, not a kernel or a script."""
    return context.forward_run is not None
