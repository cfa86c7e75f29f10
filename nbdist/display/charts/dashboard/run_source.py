"""The runs that a dashboard lists, kept up to date with the store."""

from collections.abc import Sequence
from typing import Any

from nbdist.tracking.listing import follow_runs
from nbdist.tracking.run import Run
from nbdist.tracking.store.follower import StoreFollower


class RunSource:
    """Lists `given_runs`, which may include sweeps and lists of runs, or else all stored runs."""

    def __init__(self, given_runs: Sequence[Any]) -> None:
        items = [getattr(item, "runs", item) for item in given_runs]
        runs = [
            run for item in items for run in (item if isinstance(item, list | tuple) else [item])
        ]
        for run in runs:
            if not isinstance(run, Run):
                raise TypeError(f"dashboard takes Run objects, as from nbdist.runs(), got {run!r}")
        self.lists_all_runs = not given_runs
        self._given_runs = {run.id: run for run in runs}
        self._follower = StoreFollower()
        self._stored_ids: set[str] = set()

    def read_versions(self, reads_store: bool = True) -> dict[Run, object]:
        """Returns the runs, oldest first, each with a value that changes whenever it does."""
        runs = list(self._given_runs.values())
        if self.lists_all_runs:
            runs = follow_runs(self._follower)
        elif reads_store:
            runs = self._follow_given_runs()
        return {run: self._get_version(run) for run in runs}

    def _follow_given_runs(self) -> list[Run]:
        """A copy of a run that is being written is replaced, and a deleted run is dropped."""
        stored_runs = {run.id: run for run in follow_runs(self._follower)}
        for run_id, run in list(self._given_runs.items()):
            if stored_run := stored_runs.get(run_id):
                self._stored_ids.add(run_id)
                if "running" in (run.status, stored_run.status):
                    self._given_runs[run_id] = stored_run
            elif run_id in self._stored_ids:
                del self._given_runs[run_id]
        return list(self._given_runs.values())

    def _get_version(self, run: Run) -> object:
        is_running = run.status == "running"
        if not (is_running and isinstance(run.points, dict)):  # which this process is not writing
            is_followed = is_running or self.lists_all_runs
            return run.status, is_followed and self._follower.run_revisions.get(run.id)
        lengths = [len(run.get_raw_points(*series_id)) for series_id in run.list_series_ids()]
        params = run.param_state.read_snapshot()
        return run.name, run.status, params, run.activity, len(run.artifacts), lengths
