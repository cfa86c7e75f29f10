"""The supervisor: all that `nbdist.service` uses to start ranks and run jobs on them."""

import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import closing
from functools import partial
from typing import Any

from nbdist.collectives.shard_usage import describe_shard_misuse
from nbdist.errors import ClusterError
from nbdist.protocol.jobs import (
    ExitRequest,
    InterruptRequest,
    JobRequest,
    ModuleReport,
    PromptRequest,
    RankMessage,
    ReleaseRequest,
)
from nbdist.protocol.service import JobSpec
from nbdist.serialization import SerializedPayload
from nbdist.system.interrupts import InterruptGuard
from nbdist.system.rank_format import format_ranks, group_ranks_by_value
from nbdist.tracking.activity import Activity
from nbdist.tracking.collector import RunCollector
from nbdist.tracking.notices import show_notices
from nbdist.tracking.run import Status

from .connection import ClusterConnection
from .failures import Interrupt, create_cell_error, explain_rank_exit, select_root_causes
from .job import Job, JobContext, JobSummary
from .kernel_state import KernelStateTracker
from .launchers.host_names import require_distinct_machines
from .launchers.local import LocalProcesses, describe_rank_exit
from .launchers.settings import Settings
from .module_copies import ModuleCopyChecker
from .prompts import PromptServer, create_refusal
from .pruning import PruningArbiter
from .replica_tracker import ReplicaTracker
from .router import JobRouter
from .shutdown import wait_for_exit_handlers
from .stacks import fetch_stacks, format_stacks
from .startup import StartupMonitor, explain_system_errors, launch_processes
from .status import RankStatus, collect_rank_statuses
from .watchdog import INTERRUPT_TIMEOUT_SECONDS, JobWatchdog

_FIRST_JOB_ID = 2  # a rank's startup is job 1


class Supervisor:
    """Launches one MPI world, and owns its processes, its connection and its jobs.

    Args:
        settings: How many ranks to start, and where.
        previous: The supervisor being replaced, whose Slurm allocation is reused if possible.
        keep_previous: Whether that allocation must not be cancelled to free its nodes.
        interrupts: Lets another thread cancel the start.
    """

    def __init__(
        self,
        settings: Settings,
        previous: Supervisor | None = None,
        keep_previous: bool = False,
        interrupts: InterruptGuard | None = None,
    ) -> None:
        self.settings = settings
        self.ranks = range(settings.size)
        self.failed_ranks: list[int] = []
        """The ranks that caused the latest failure of a cell or function."""
        self._prompt_servers: dict[int, PromptServer] = {}
        """By id, for the jobs that are being waited for."""
        self._owner_pid = os.getpid()
        self._job_ids = itertools.count(_FIRST_JOB_ID)
        self._lock = threading.Lock()
        """For the state that concurrent jobs share."""
        self._replica_tracker = ReplicaTracker()
        self._summaries: dict[int, JobSummary] = {}
        """By id, of the latest job with the user's code, and of those running at its start."""
        self.run_collector: RunCollector = RunCollector(
            previous.run_collector if previous else None
        )
        self._kernel_state = KernelStateTracker(settings)
        self._module_copies = ModuleCopyChecker()
        with interrupts or InterruptGuard(redeliver=False) as interrupts, explain_system_errors():
            self.processes: LocalProcesses = launch_processes(
                settings, previous.processes if previous else None, keep_previous, interrupts
            )
            try:
                self._router = JobRouter(self.processes.directory, self.run_collector)
                startup = StartupMonitor(settings, self.processes, interrupts)
                self._connection = ClusterConnection(
                    self.processes, settings.size, startup, self._route_message
                )
            except BaseException:
                self.processes.kill_all_processes()
                raise
        try:
            require_distinct_machines(settings.hosts or {}, self._connection.rank_infos)
        except ClusterError:
            self.stop()
            raise

    def get_activity(self) -> dict[int, Activity]:
        """Returns each rank's activity in the latest cell or function, and in concurrent ones."""
        activities = [summary.activity.copy() for summary in self._summaries.values()]
        return dict(sorted(item for activity in activities for item in activity.items()))

    def get_idle_ranks(self) -> list[int]:
        """Returns the live ranks that can accept a job."""
        busy_ranks = self._router.get_busy_ranks()
        return [rank for rank in self._connection.get_live_ranks() if rank not in busy_ranks]

    def get_rank_statuses(self) -> list[RankStatus]:
        return collect_rank_statuses(self._connection, self._router.get_busy_ranks())

    def get_busy_ranks(self) -> list[int]:
        """Returns the live ranks that are in a job, even one that nothing waits for."""
        busy_ranks = self._router.get_busy_ranks()
        return [rank for rank in self._connection.get_live_ranks() if rank in busy_ranks]

    def fetch_busy_stacks(self) -> dict[int, str]:
        return fetch_stacks(self._connection, self.get_busy_ranks())

    def query_idle_rank(self, query: Callable[..., Any], *arguments: Any) -> Any:
        """Returns the result of `query` on the first idle rank, or None if there is none."""
        if idle_ranks := self.get_idle_ranks():
            return self._connection.query_rank(idle_ranks[0], query, *arguments)
        return None

    def post_query(self, rank: int, query: Callable[..., Any], *arguments: Any) -> None:
        self._connection.post_query(rank, query, *arguments)

    def request_busy_query(self, query: Callable[..., Any]) -> dict[int, Any]:
        return self._connection.request_busy_query(query)

    def finish_started_runs(self) -> None:
        self.run_collector.finish_started_runs()

    def release_payloads(self, ranks: Iterable[int]) -> None:
        self._connection.send_message(ranks, ReleaseRequest())

    def interrupt_busy_ranks(self, ranks: Collection[int], *, is_immediate: bool = False) -> None:
        """Interrupts each job that is running on any of `ranks`, on all of its ranks."""
        for job_id, job_ranks in group_ranks_by_value(self._router.get_busy_ranks()).items():
            if any(rank in ranks for rank in job_ranks):
                self._connection.send_message(job_ranks, InterruptRequest(job_id, is_immediate))

    def stop(self, interrupts: InterruptGuard | None = None) -> None:
        """Lets the ranks exit normally, flushing their files, and kills those that do not."""
        if os.getpid() != self._owner_pid:  # a fork of the kernel is exiting
            return
        with interrupts or InterruptGuard(redeliver=False) as guard, closing(self._connection):
            self.processes.kill_all_processes(lambda: self._exit_ranks(guard))

    def kill_ranks(self) -> None:
        """Ends the ranks at once, without their exit handlers."""
        with closing(self._connection):
            self.processes.kill_all_processes()

    def create_job(self, spec: JobSpec, context: JobContext) -> Job:
        """Returns a job for `run_job`."""
        ranks = spec.ranks
        if spec.has_own_world:
            default_run = self.run_collector.create_own_world_run(
                ranks, spec.run_name, spec.trial_run
            )
            open_run = None
        else:
            default_run, open_run = self.run_collector.create_job_runs(
                len(self.ranks), ranks, spec.run_name, spec.get_source is not None
            )
        with self._lock:
            kernel_state = self._kernel_state.capture_state(ranks)
            replica_keys, failed_job_count = [], 0
            if not spec.has_own_world:
                replica_keys = self._replica_tracker.select_pending_keys(ranks)
                failed_job_count = self._replica_tracker.share_failed_job_count(ranks)
        request = JobRequest(
            job_id=next(self._job_ids),
            task=spec.task,
            arguments=spec.arguments,
            excluded_ranks=[rank for rank in self.ranks if rank not in ranks],
            failed_job_count=failed_job_count,
            runs_user_code=spec.get_source is not None,
            default_run=default_run,
            open_run=open_run,
            kernel_state=kernel_state,
            replicas_to_synchronize=replica_keys,
            profile=spec.profile,
            plot=spec.plot,
            own_world_ranks=tuple(ranks) if spec.has_own_world else (),
        )
        job = Job(request, spec, context, self.run_collector)
        if spec.pruning and (objective := spec.pruning.search.objective):
            request.pruning_metric = objective.metric
            send = partial(self._connection.send_message, ranks)
            job.pruning_arbiter = PruningArbiter(spec.pruning, ranks, send)
        return job

    def run_job(self, job: Job) -> list[SerializedPayload]:
        """Runs `job`, and returns its results in rank order.

        Raises:
            ClusterError: One of its ranks is dead or stays busy, or the cluster is lost.
            CellError: It failed, timed out or deadlocked.
            Interrupt: It was interrupted.
        """
        status: Status = "failed"
        is_started = False
        try:
            with job.interrupts as interrupts:
                self._router.attach_job(job)
                self._prompt_servers[job.id] = PromptServer(job, self._connection)
                try:
                    self._wait_for_idle_ranks(job, interrupts)
                    is_started = True
                    self._start_job(job)
                    abort_reason = self._wait_for_results(job, interrupts)
                    with self._lock:
                        replica_misuse = self._replica_tracker.record_results(job)
                    advice = self._format_advice(job)
                finally:
                    self._prompt_servers.pop(job.id).interrupt_debuggers()
                    self._router.detach_job(job)
                    job.observer.close()
            if interrupts.count:
                status = "interrupted"
                raise job.create_error(Interrupt, advice)
            if job.failures or abort_reason:
                causes = {failure.name for failure in select_root_causes(job.failures).values()}
                if causes == {"KeyboardInterrupt"} and not abort_reason:  # by another thread
                    status = "interrupted"
                raise job.create_error(
                    lambda failures, text: create_cell_error(failures, abort_reason, text), advice
                )
            if misuse := replica_misuse or describe_shard_misuse(job.get_shard_usages()):
                raise create_cell_error({}, misuse, advice)
            status = (
                "pruned" if job.pruning_arbiter and job.pruning_arbiter.is_pruned else "finished"
            )
            return job.get_payloads()
        finally:
            affects_cluster = job.request.runs_user_code and not job.request.own_world_ranks
            if is_started and affects_cluster and status != "finished":
                with self._lock:
                    self._replica_tracker.record_failure(job.ranks)
                self.failed_ranks = sorted(select_root_causes(job.failures))
            job.record_final_status(status)

    def _exit_ranks(self, interrupts: InterruptGuard) -> None:
        rank_exits, rank_infos = self.processes.get_rank_exits(), self._connection.rank_infos
        ranks = [rank for rank in self.ranks if rank not in rank_exits]
        self.processes.record_stopping_ranks({rank: rank_infos[rank].pid for rank in ranks})
        self.interrupt_busy_ranks(self.ranks, is_immediate=True)
        self._connection.send_message(self.ranks, ExitRequest())
        wait_for_exit_handlers(self.processes, ranks, self._router.get_busy_ranks, interrupts)

    def _route_message(self, rank: int, message: RankMessage) -> None:
        if isinstance(message, ModuleReport):
            host = self._connection.rank_infos[rank].host
            self._module_copies.compare_copies(host, message.copies)
        elif not isinstance(message, PromptRequest):
            self._router.route_message(rank, message)
        elif prompts := self._prompt_servers.get(message.job_id):
            prompts.add_request(rank, message)
        else:
            self._connection.send_message([rank], create_refusal(message.job_id))

    def _wait_for_idle_ranks(self, job: Job, interrupts: InterruptGuard) -> None:
        deadline = time.monotonic() + INTERRUPT_TIMEOUT_SECONDS
        while True:
            self._connection.raise_if_cluster_lost()
            for rank, rank_exit in self.processes.get_rank_exits().items():
                if rank in job.ranks:
                    self._check_liveness(job)  # which posts the dead ranks' last output
                    job.process_events(wait=False)
                    cause = f"{describe_rank_exit(rank_exit)}. {explain_rank_exit(rank_exit)}"
                    raise ClusterError(f"rank {rank} {cause.strip()} {self._format_restart_hint()}")
            busy_ranks = sorted(self._router.get_busy_ranks().keys() & job.ranks)
            job.process_events(wait=bool(busy_ranks))
            interrupts.raise_if_interrupted()
            if not busy_ranks:
                return
            if time.monotonic() > deadline:
                description = self._describe_stuck_ranks(busy_ranks)
                raise ClusterError(f"an earlier cell has not ended.\n{description}")

    def _start_job(self, job: Job) -> None:
        self._router.mark_ranks_busy(job)
        self.run_collector.begin_job(job.request.default_run, job.ranks, job.request.has_own_world)
        if job.request.runs_user_code:
            with self._lock:
                running = {i: s for i, s in self._summaries.items() if i in self._prompt_servers}
                self._summaries = running | {job.id: job.summary}
            self._module_copies.begin_job(may_reload=job.request.kernel_state is not None)
        self._connection.announce_dead_ranks()
        self._connection.send_message(job.ranks, job.request)
        self._kernel_state.mark_state_sent(job.request.kernel_state, job.ranks)

    def _wait_for_results(self, job: Job, interrupts: InterruptGuard) -> str:
        """Returns the watchdog's `abort_reason`. Ranks are left pending if it abandons `job`."""
        watchdog, prompts = JobWatchdog(job, self._connection), self._prompt_servers[job.id]

        def should_cancel_prompt(ranks: list[int]) -> bool:
            watchdog.check_timeout()
            busy_ranks = self._router.get_busy_ranks().keys() & self._connection.get_live_ranks()
            return bool(watchdog.abort_reason) or busy_ranks.isdisjoint(ranks)

        while True:
            job.process_events(wait=True)
            for notice in self._module_copies.pop_notices(is_job_finished=not job.pending_ranks):
                job.observer.on_notice(notice)
            if not job.pending_ranks or watchdog.should_abandon_job():
                return watchdog.abort_reason
            watchdog.forward_interrupts(interrupts.count)
            watchdog.check_timeout()
            self._check_liveness(job)
            if not prompts.paused_ranks:
                watchdog.check_progress()
            elif interrupts.count or watchdog.abort_reason:
                prompts.interrupt_debuggers()
            elif prompts.serve_prompt(interrupts, should_cancel_prompt):
                # The time at the prompt is no stall, so all timers start again.
                watchdog = JobWatchdog(job, self._connection)
                job.first_failure_time = time.monotonic() if job.failures else math.inf
            job.observer.on_tick()
            show_notices()

    def _check_liveness(self, job: Job) -> None:
        self._connection.raise_if_cluster_lost()
        self._connection.announce_dead_ranks()
        for rank, rank_exit in self.processes.get_rank_exits().items():
            self._router.route_rank_exit(job, rank, rank_exit)

    def _format_advice(self, job: Job) -> str:
        """Returns what the user can do about stuck or dead ranks, or "" if there are none."""
        if pending_ranks := job.pending_ranks:
            return self._describe_stuck_ranks(pending_ranks)
        if job.failures and self.processes.get_rank_exits().keys() & job.ranks:
            return self._format_restart_hint()
        return ""

    def _describe_stuck_ranks(self, ranks: list[int]) -> str:
        stacks = format_stacks(fetch_stacks(self._connection, ranks, is_brief=True))
        return (
            f"It is still running on {format_ranks(ranks)}.\n{stacks}\n"
            f"Wait for it, or try `%distributed interrupt`. {self._format_restart_hint()}"
        )

    def _format_restart_hint(self) -> str:
        idle_ranks = self.get_idle_ranks()
        if idle_ranks and self.processes.get_rank_exits():
            return (
                "`%distributed restart --keep-all` continues on new ranks, with variables from "
                f"{format_ranks(idle_ranks)}."
            )
        if idle_ranks:
            return (
                f"`%distributed restart --keep a,b` starts new ranks with variables from rank "
                f"{idle_ranks[0]}, and `%distributed pull a --rank {idle_ranks[0]}` works too."
            )
        return "`%distributed restart` starts new ranks, without the variables."
