"""The kernel's side of tracking in a cluster: merges what each rank's `sender` reads."""

import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress

from nbdist.errors import NbdistError

from . import store
from .activity import Activity
from .agreement import EditResolver
from .cluster_runs import (
    ClusterRuns,
    RunningJob,
    find_kernel_run,
    is_run_in_use,
    release_from_clusters,
)
from .deltas import RunDelta, apply_delta
from .lifecycle import finish_run
from .locations import locate_store
from .params import Params
from .redaction import known_api_keys
from .registry import registry
from .reopening import reopen_run
from .repeated_runs import RepeatedRuns
from .run import Run, RunHeader, Status
from .sender import TrackingUpdate
from .series import LOGGED_KINDS
from .system_series import sample_activity


class RunCollector:
    """Builds whole runs from the updates of one cluster's ranks, and has them saved.

    Args:
        previous: The same cluster's collector before a restart, whose open run continues.
    """

    def __init__(self, previous: RunCollector | None = None) -> None:
        self._cluster: ClusterRuns = previous._cluster if previous else ClusterRuns()
        self._edit_resolver = EditResolver()
        self._sent_params: dict[int, Params | None] = {}
        """By rank, the snapshot of the open run's parameters that it has received."""
        self._job_params: weakref.WeakKeyDictionary[Run, Params] = weakref.WeakKeyDictionary()
        """By a job's default run, the snapshot that its ranks have once it starts."""
        self._default_runs: weakref.WeakValueDictionary[str, Run] = (
            previous._default_runs if previous else weakref.WeakValueDictionary()
        )
        """Of the running jobs. One is registered only when a rank logs to it."""
        self._ended_ranks: weakref.WeakKeyDictionary[Run, dict[float, set[int]]]
        self._ended_ranks = weakref.WeakKeyDictionary()
        """By run and its `resume_time`."""
        self._world_ranks: dict[int, int] = {}
        """By rank, its number in the world of its latest job, under which runs know it."""

    def create_job_runs(
        self, world_size: int, ranks: Sequence[int], name: str | None, runs_user_code: bool = False
    ) -> tuple[Run, Run | None]:
        """The job's default run, and a continuation of the open run, for `RunSender.begin_job`."""
        default_run = self._create_default_run(world_size, name)
        with registry.lock:
            is_independent = name and self._cluster.list_reserved_runs(ranks)
            open_run = None if is_independent else self._cluster.select_open_run(ranks)
            if runs_user_code:
                self._cluster.jobs |= dict.fromkeys(ranks, RunningJob(open_run))
        if not open_run:
            return default_run, None
        open_run.include_ranks(world_size)
        params = self._job_params[default_run] = open_run.param_state.read_snapshot()
        needs_params = any(self._sent_params.get(rank) is not params for rank in ranks)
        continuation = open_run.create_continuation(params if needs_params else None)
        continuation.store_location = locate_store(open_run.id)
        return default_run, continuation

    def create_own_world_run(
        self, ranks: Sequence[int], name: str | None, trial_run: Run | None
    ) -> Run:
        """The default run of a job with its own world, which never gets the open run."""
        run = trial_run or self._create_default_run(len(ranks), name)
        with registry.lock:
            setting = trial_run.param_state.read_snapshot() if trial_run else {}
            self._cluster.jobs |= dict.fromkeys(
                ranks, RunningJob(None, setting, has_own_world=True)
            )
        return run

    def begin_job(
        self, default_run: Run, ranks: Sequence[int], has_own_world: bool = False
    ) -> None:
        """Records that `ranks` have been sent their runs."""
        self._world_ranks |= {r: i if has_own_world else r for i, r in enumerate(ranks)}
        self._sent_params |= dict.fromkeys(ranks, self._job_params.pop(default_run, None))

    @contextmanager
    def repeat_runs(self, world_size: int, name: str | None) -> Iterator[RepeatedRuns]:
        """The context of all attempts of a job, which later collectors of this cluster share."""
        default_run, _ = self.create_job_runs(world_size, (), name)
        runs = self._cluster.repeated_runs = RepeatedRuns(
            default_run, self._cluster.select_open_run(())
        )
        try:
            yield runs
        finally:
            self._cluster.repeated_runs = None

    def merge_update(self, rank: int, update: TrackingUpdate) -> list[Run]:
        """Returns the runs that got new points. Any thread may call it."""
        known_api_keys.update(update.api_keys)
        with registry.lock:
            if self._cluster.repeated_runs:
                self._cluster.repeated_runs.record_resumption(update.resume_times)
            runs = [self._merge_delta(rank, delta) for delta in update.deltas]
            for run_id, activity in update.run_activity.items():
                self._set_activity(run_id, rank, activity)
        return [
            run for run, delta in zip(runs, update.deltas, strict=True) if delta.has_logged_points
        ]

    def record_rank_state(self, default_run: Run, rank: int, state: str) -> None:
        """Records how the job of `default_run` ended on `rank`, in that run and the open one."""
        with registry.lock:
            for run in filter(None, [default_run, self._cluster.get_job_run(rank)]):
                activity = run.activity.get(self._world_ranks.get(rank, rank), Activity())
                self._set_activity(run.id, rank, activity._replace(state=state))

    def finish_job(
        self,
        default_run: Run,
        ranks: Sequence[int],
        updated_runs: Collection[Run],
        status: Status,
        failed_ranks: Collection[int],
        has_dead_rank: bool,
    ) -> None:
        """Gives `status` to the job's default run, and to the other runs that it logged to."""
        runs = list(updated_runs)
        open_run = self._cluster.get_job_run(ranks[0])
        # The job may have failed before its first point, or have lost its points with a rank.
        if (
            open_run
            and failed_ranks
            and (has_dead_rank or not open_run.list_series_ids(LOGGED_KINDS))
        ):
            runs.append(open_run)
        for run in runs:
            run.final_status = status
            ended_ranks = self._ended_ranks.get(run, {}).get(run.resume_time)
            if run.status == "finished" and ended_ranks and not ended_ranks >= set(failed_ranks):
                run.status = status  # a rank failed before its `end_run`
            registry.saver.track_run(run)  # it may have been saved before its source was added
        with registry.lock:
            for rank in ranks:
                self._cluster.jobs.pop(rank, None)
            for run in self._edit_resolver.resolve_conflicts(busy_ranks=self._cluster.jobs.keys()):
                registry.saver.track_run(run)
            ended_runs = {run for run in self._cluster.superseded_runs if not is_run_in_use(run)}
            self._cluster.superseded_runs -= ended_runs
        for run in ended_runs:
            finish_run(run)
        if not default_run.sweep:  # the scheduler ends a trial's run
            finish_run(default_run, status)

    def finish_started_runs(self) -> None:
        """Call it once the ranks have stopped."""
        self._cluster.finish_started_runs()

    def _create_default_run(self, world_size: int, name: str | None) -> Run:
        run = Run(world_size=world_size, store_location=locate_store())
        run.name = name or run.name
        self._default_runs[run.id] = run
        return run

    def _merge_delta(self, rank: int, delta: RunDelta) -> Run:
        header = delta.header
        run = registry.runs.get(header.id) or self._load_or_create_run(rank, header)
        if header.resume_time > run.resume_time:
            reopen_run(run, header, registry.saver.get_path(run))
            release_from_clusters(run)
            self._cluster.add_started_run(rank, run)
            self._register_run(rank, run)
        for call in delta.logger_calls:
            registry.route_logger_call(call, run)
        if self._cluster.repeated_runs:
            delta = self._cluster.repeated_runs.defer_failure(run, delta)
        if job := self._cluster.jobs.get(rank):
            delta = delta._replace(param_edits=delta.param_edits.omit_keys(job.setting))
        apply_delta(run, delta._replace(logger_calls=()))
        registry.saver.track_run(run)
        if run.sweep and header.logger_options and not run.logger_options:
            run.logger_options = header.logger_options  # from `start_run` in the trial
            registry.start_logger_writers(run)
        self._edit_resolver.record_edits(run, rank, delta)
        if delta.has_logged_points and run is find_kernel_run():
            self._cluster.logged_run = run
        if header.status != "running":
            ranks = self._ended_ranks.setdefault(run, {}).setdefault(header.resume_time, set())
            ranks.add(rank)
            if len(ranks) == header.world_size and header.resume_time == run.resume_time:
                registry.complete_logger_writers(run)
        return run

    def _set_activity(self, run_id: str, rank: int, activity: Activity) -> None:
        if run := registry.runs.get(run_id) or self._default_runs.get(run_id):
            rank = self._world_ranks.get(rank, rank)
            run.set_activity(rank, activity)
            sample_activity(run, rank, activity)
            if run_id in registry.runs:
                registry.saver.track_run(run)

    def _load_or_create_run(self, rank: int, header: RunHeader) -> Run:
        """A rank's thread may log long after its job has ended and its run has left memory."""
        run = self._default_runs.get(header.id)
        if run is None:
            with suppress(NbdistError):
                if stored_run := store.load_run(store.get_run_path(header.id)):
                    registry.runs[header.id] = stored_run
                    return stored_run
            run = Run.from_header(header)
            if run.spans_cells:
                self._cluster.add_started_run(rank, run)
            else:
                run.status = "finished"
        self._register_run(rank, run)
        return run

    def _register_run(self, rank: int, run: Run) -> None:
        self._cluster.index_run(rank, run)
        registry.saver.track_run(run)  # first, since the loggers read its files from the store
        registry.start_logger_writers(run)
