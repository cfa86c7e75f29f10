"""Decides which cluster, and which of its jobs, logs to each open run."""

import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from .context import context
from .lifecycle import finish_run, get_open_run, register_run
from .notices import post_notice
from .params import Params
from .registry import registry
from .repeated_runs import RepeatedRuns
from .run import Run

_clusters: weakref.WeakSet[ClusterRuns] = weakref.WeakSet()
"""Those that are running."""
_rank_started_runs: weakref.WeakSet[Run] = weakref.WeakSet()
"""The runs from `start_run` on the ranks of any cluster."""


@dataclass(eq=False)
class RunningJob:
    """A job with the user's code. While it runs, no other job gets its `open_run`."""

    open_run: Run | None
    setting: Params = field(default_factory=dict)
    """A trial's parameters from its sweep, which its code cannot change in its run."""
    has_own_world: bool = False


class ClusterRuns:
    """The runs of one cluster, across its restarts. No other cluster logs to them."""

    def __init__(self) -> None:
        self.started_runs: dict[Run, set[int]] = {}
        """From `start_run` on these ranks, oldest first, each with the ranks that called it."""
        self.logged_run: Run | None = None
        """The latest run from the kernel's `start_run` that these ranks have logged to."""
        self.jobs: dict[int, RunningJob] = {}
        """By rank."""
        self.superseded_runs: set[Run] = set()
        """They are no longer open in the kernel, and end with the job that logs to them."""
        self.foreign_run: Run | None = None
        """The kernel's run, once another cluster has been seen to own it."""
        self.repeated_runs: RepeatedRuns | None = None
        """Of the running job, if it may be restarted."""
        _clusters.add(self)

    def list_reserved_runs(self, excluded_ranks: Collection[int] = ()) -> list[Run | None]:
        """The open runs of the jobs outside `excluded_ranks`, which may not have logged yet."""
        return [job.open_run for r, job in self.jobs.copy().items() if r not in excluded_ranks]

    def is_run_in_use(self, run: Run) -> bool:
        repeated_runs = self.repeated_runs
        return run in (repeated_runs.list_runs() if repeated_runs else self.list_reserved_runs())

    def get_job_run(self, rank: int) -> Run | None:
        """The open run of the job on `rank`."""
        run = job.open_run if (job := self.jobs.get(rank)) else None
        return run if run and (run.status == "running" or run is find_kernel_run()) else None

    def select_open_run(self, ranks: Sequence[int]) -> Run | None:
        """The kernel's run, unless another cluster or job has it, or else one from these ranks."""
        reserved_runs, kernel_run = self.list_reserved_runs(ranks), find_kernel_run()
        started_runs = [
            run
            for run, run_ranks in self.started_runs.copy().items()
            if run.status == "running"
            and run not in (*reserved_runs, *self.superseded_runs)
            and not (ranks and run_ranks.isdisjoint(ranks))
        ]
        own_run = started_runs[-1] if started_runs else None
        if not kernel_run or kernel_run in reserved_runs or self._is_foreign(kernel_run):
            return own_run
        return own_run if own_run and kernel_run is self.foreign_run else kernel_run

    def _is_foreign(self, run: Run) -> bool:
        return run is not self.logged_run and any(
            run in (cluster.logged_run, *cluster.list_reserved_runs())
            for cluster in list(_clusters)
            if cluster is not self
        )

    def add_started_run(self, rank: int, run: Run) -> None:
        """It supersedes the runs of its job's ranks. A task's run ends with the task instead."""
        job = self.jobs.get(rank)
        _rank_started_runs.add(run)
        if job and job.has_own_world:
            self.superseded_runs.add(run)
            return
        ranks = {r for r, other in self.jobs.items() if other is job} or {*range(run.world_size)}
        started = {r: rs for r, rs in self.started_runs.items() if r.status == "running"}
        self.superseded_runs |= {other for other in started if started[other] & ranks}
        self.superseded_runs.discard(run)
        self.started_runs = started | {run: ranks}
        if self.repeated_runs:
            self.repeated_runs.add_started_run(run)

    def index_run(self, rank: int, run: Run) -> None:
        """Calls `register_run`, and keeps the kernel's open run unless `run` replaces it."""
        kernel_run, open_run = find_kernel_run(), get_open_run()
        register_run(run)
        if run.spans_cells and (job := self.jobs.get(rank)):
            if job.has_own_world:
                context.select_runs(context.default_run, open_run)
            elif kernel_run and kernel_run is not job.open_run and kernel_run.status == "running":
                context.select_runs(context.default_run, kernel_run)  # the job has not ended it
            job.open_run = run
        if kernel_run and self._is_foreign(kernel_run):
            context.select_runs(context.default_run, kernel_run)
            if not run.spans_cells and kernel_run is not self.foreign_run:
                post_notice(
                    f"Another cluster logs to the run {kernel_run.name!r}, so this one logs to "
                    f"{run.name!r}. For a run across cells, call start_run() on its ranks."
                )
            self.foreign_run = kernel_run

    def finish_started_runs(self) -> None:
        """Ends the runs that these ranks have left open, and releases the kernel's."""
        _clusters.discard(self)
        while self.started_runs:
            finish_run(self.started_runs.popitem()[0])

    def get_available_kernel_run(self) -> Run | None:
        """The open run from this process's `start_run`, unless another cluster owns it."""
        run = find_kernel_run()
        return run if run and run.status == "running" and not self._is_foreign(run) else None

    def claim_kernel_run(self, run: Run) -> None:
        """Keeps other clusters from logging to `run`, which a detached cluster now writes."""
        self.logged_run = run

    def add_mirror(self, run: Run) -> None:
        """Indexes the copy of a detached cluster's run, which no other cluster logs to."""
        registry.runs[run.id] = run
        _rank_started_runs.add(run)


def is_run_in_use(run: Run) -> bool:
    """Whether a running job may log to `run`."""
    return any(cluster.is_run_in_use(run) for cluster in list(_clusters))


def leave_open_run_to_job() -> None:
    """If a running job has the open run, makes that run end with the job, and deselects it."""
    with registry.lock:
        for cluster in list(_clusters):
            if (run := get_open_run()) and cluster.is_run_in_use(run):
                cluster.superseded_runs.add(run)
                context.select_runs(context.default_run, None)


def release_from_clusters(run: Run) -> None:
    """Makes a resumed run belong to no cluster, as a new one does."""
    _rank_started_runs.discard(run)
    for cluster in list(_clusters):
        cluster.started_runs.pop(run, None)
        if cluster.logged_run is run:
            cluster.logged_run = None


def find_kernel_run() -> Run | None:
    """The open run, if `start_run` was called in this process."""
    run = get_open_run()
    return None if run in _rank_started_runs else run
