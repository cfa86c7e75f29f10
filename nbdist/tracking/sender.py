"""The rank's side of tracking in a cluster: reads what the kernel's `collector` has yet to get."""

from collections.abc import Callable
from typing import NamedTuple

from nbdist.collectives.world import get_world
from nbdist.errors import NbdistError

from . import attempts
from .activity import Activity
from .activity_tracker import ActivityTracker
from .context import context
from .deltas import RunCursor, RunDelta
from .lifecycle import register_run
from .locations import create_forwarding_cursor
from .redaction import collect_api_keys
from .registry import registry
from .run import Run
from .run_params import compute_edits


class TrackingUpdate(NamedTuple):
    """What a rank has logged and measured since its previous update."""

    deltas: list[RunDelta]
    job_activity: Activity | None
    """The totals since the job began, if it runs the user's code."""
    run_activity: dict[str, Activity]
    """By id, the totals of the runs that were current for some of that time."""
    api_keys: set[str]
    """For the kernel to keep out of the store."""
    resume_times: attempts.ResumeTimes
    """They apply before the points of `deltas`."""


class RunSender:
    """Makes this process a cluster's rank, whose runs are saved by the kernel. Not thread-safe."""

    def __init__(self, deliver_update: Callable[[], None]) -> None:
        """`deliver_update` sends the next update, and waits until the kernel has merged it."""
        self._deliver_update = deliver_update
        self._cursors: list[RunCursor] = []
        self._new_cursors: list[RunCursor] = []
        self._param_errors: list[str] = []
        context.is_fork = False  # a rank is a fork of its monitor, which may have imported this
        context.forward_run = self._forward_run

    @property
    def has_new_runs(self) -> bool:
        return bool(self._new_cursors)

    def begin_job(
        self,
        default_run: Run,
        open_run: Run | None,
        tracks_activity: bool,
        has_own_world: bool = False,
    ) -> None:
        """Adopts the kernel's current runs, and drops the others.

        A job with its own world keeps the notebook's open run, whose object the user may hold.
        """
        open_run = default_run if default_run.sweep else open_run and _get_local_copy(open_run)
        context.select_runs(default_run, open_run)
        self._cursors = [
            cursor
            for cursor in self._cursors
            if cursor.run is open_run or (has_own_world and cursor.run.spans_cells)
        ]
        kept_runs = [cursor.run for cursor in self._cursors]
        self._param_errors = []
        for run_id, run in list(registry.runs.items()):
            if run not in kept_runs:  # the store has all ranks' points, and the final status
                del registry.runs[run_id]
        for cursor in self._cursors:
            cursor.skip_edits()  # which are the kernel's
        if open_run and open_run not in kept_runs:
            register_run(open_run)
            self._forward_run(open_run)
        registry.newest_run = open_run
        if tracks_activity:
            host = get_world().host
            context.activity_tracker = ActivityTracker(host.state_table, host.rank)
            context.activity_tracker.switch_run(open_run or default_run)

    def end_job(self) -> TrackingUpdate:
        update, context.activity_tracker = self.read_update(), None
        return update

    def raise_if_params_refused(self) -> None:
        """For the runs that are open, and those that have ended in this job."""
        errors = [cursor.run.param_state.error for cursor in self._cursors]
        for error in filter(None, errors + self._param_errors):
            raise NbdistError(f"the cell ran, and its metrics are saved, but {error}")

    def read_update(self, measures_activity: bool = True) -> TrackingUpdate:
        # Activity first, so that every run that it names is among the deltas.
        tracker = context.activity_tracker if measures_activity else None
        job_activity = tracker.update_run_activity() if tracker else None
        run_activity = tracker.pop_updated_activity() if tracker else {}
        while self._new_cursors:
            self._cursors.append(self._new_cursors.pop(0))
        # Before the deltas, so that a run that ends in between is read once more.
        open_cursors = [cursor for cursor in self._cursors if cursor.run.status == "running"]
        deltas = [delta for cursor in self._cursors if (delta := cursor.read_delta())]
        self._param_errors += [
            cursor.run.param_state.error for cursor in self._cursors if cursor not in open_cursors
        ]
        self._cursors = open_cursors
        resume_times = attempts.pop_resume_times()  # after the deltas, so that no point precedes it
        return TrackingUpdate(deltas, job_activity, run_activity, collect_api_keys(), resume_times)

    def _forward_run(self, run: Run) -> None:
        self._new_cursors.append(create_forwarding_cursor(run, self._deliver_update))


def _get_local_copy(run: Run) -> Run:
    """The object that `start_run` returned on this rank, if any, since the user may hold it."""
    local_run = registry.runs.get(run.id, run)
    if local_run.resume_time != run.resume_time:  # it has ended, and its points have been sent
        return run
    local_run.include_ranks(run.world_size)
    local_run.name, local_run.final_status = run.name, run.final_status
    local_run.previous_steps, local_run.store_location = run.previous_steps, run.store_location
    if run.has_params:
        local_params = local_run.param_state
        local_params.apply_edits(
            compute_edits(local_params.read_snapshot(), run.param_state.read_snapshot())
        )
    return local_run
