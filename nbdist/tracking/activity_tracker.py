"""Attributes a rank's time to whichever run it is logging to."""

import threading

from nbdist.core import RankStateTable

from .activity import Activity, ActivityMeter
from .run import Run


class ActivityTracker:
    """Adds this rank's measured activity to one run at a time."""

    def __init__(self, state_table: RankStateTable, rank: int) -> None:
        self._meter = ActivityMeter(state_table)
        self._rank = rank
        self._run: Run | None = None
        self._attributed_totals = Activity()
        self._updated_activity: dict[str, Activity] = {}
        self._lock = threading.RLock()

    def switch_run(self, run: Run | None) -> None:
        with self._lock:
            if run is self._run:
                return
            if self._run:
                status = self._run.status
                self.update_run_activity("finished" if status == "running" else status)
            else:  # the time since the last update belongs to no run
                self._attributed_totals = self._meter.read_activity()
            self._run = run

    def update_run_activity(self, state: str | None = None) -> Activity:
        """Adds the time since the last update to the run, and returns the rank's totals."""
        with self._lock:
            totals = self._meter.read_activity()
            if run := self._run:
                increment = totals.add_times(self._attributed_totals, -1)
                activity = increment.add_times(run.activity.get(self._rank, Activity()))
                self._updated_activity[run.id] = activity._replace(state=state or activity.state)
                run.set_activity(self._rank, self._updated_activity[run.id])
            self._attributed_totals = totals
            return totals

    def pop_updated_activity(self) -> dict[str, Activity]:
        """By run id, the totals that have changed since the previous call."""
        with self._lock:
            updated_activity, self._updated_activity = self._updated_activity, {}
            return updated_activity
