"""The state of one job: its request, and the output, activity and results of its ranks."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from queue import Empty, Queue
from typing import NamedTuple

from nbdist.collectives.replicas import ReplicaKey, ReplicaStatus
from nbdist.collectives.shard_usage import ShardUsage
from nbdist.errors import CellError, Failure
from nbdist.protocol.jobs import DisplayOutput, JobRequest, JobResult, TextOutput
from nbdist.protocol.profiles import PROFILE_TYPE
from nbdist.protocol.pruning import ObjectiveReport, StopRequest
from nbdist.protocol.service import JobSpec
from nbdist.serialization import SerializedPayload
from nbdist.system.interrupts import InterruptGuard
from nbdist.system.rank_format import format_ranks
from nbdist.tracking.activity import Activity
from nbdist.tracking.collector import RunCollector
from nbdist.tracking.run import Run, Status

from .failures import Interrupt, get_final_state, is_rank_exit, summarize_failures
from .observer import JobObserver
from .pruning import PruningArbiter

POLL_SECONDS = 0.05


class JobProgress(NamedTuple):
    """A `JobReport` whose points have been merged into their runs."""

    updated_runs: list[Run]
    activity: Activity | None


type Event = tuple[
    int, TextOutput | DisplayOutput | JobProgress | JobResult | ObjectiveReport | StopRequest
]
"""A rank, and what it sent."""


type AnswerReader = Callable[[str, Callable[[], bool]], str | BaseException]
"""Takes a debugger's prompt and a cancellation check, as `prompts.read_answer` does."""


class JobContext(NamedTuple):
    """How a job interacts with its client."""

    observer: JobObserver
    interrupts: InterruptGuard
    """Another thread may interrupt the job through it."""
    read_answer: AnswerReader | None = None
    """None prompts in this process."""


@dataclass
class JobSummary:
    """What is retained of a job after its end. It references no payload or run."""

    activity: dict[int, Activity] = field(default_factory=dict)


class Job:
    """A cell, function or transfer on some ranks.

    Any thread may post events. The thread that runs the job processes them.

    Args:
        request: What the ranks are sent.
        spec: What the client has requested.
        context: Shows its output, and interrupts it.
        run_collector: Holds the cluster's runs.
    """

    def __init__(
        self,
        request: JobRequest,
        spec: JobSpec,
        context: JobContext,
        run_collector: RunCollector,
    ) -> None:
        self.id = request.job_id
        self.request = request
        self.ranks = spec.ranks
        self.observer, self.interrupts, self.read_answer = context
        self.timeout_seconds = spec.timeout_seconds
        self.elapsed_seconds = 0.0
        """Of the timeout, which earlier attempts have used."""
        self.default_run = request.default_run
        self.summary = JobSummary()
        self.first_failure_time = math.inf
        self.pruning_arbiter: PruningArbiter | None = None
        self._get_source = spec.get_source
        self._run_collector = run_collector
        self._updated_runs: set[Run] = set()
        self._results: dict[int, JobResult] = {}
        # Not a SimpleQueue, whose get() has been seen to block forever despite a short timeout.
        self._events: Queue[Event] = Queue()

    @property
    def pending_ranks(self) -> list[int]:
        """The ranks whose result has not been processed."""
        return [rank for rank in self.ranks if rank not in self._results]

    @property
    def failures(self) -> dict[int, Failure]:
        return {rank: result.failure for rank, result in self._results.items() if result.failure}

    def get_world_rank(self, rank: int) -> int:
        """Returns what `nbdist.rank()` is in this job on the cluster's `rank`."""
        return self.ranks.index(rank) if self.request.own_world_ranks else rank

    def key_by_world_rank[T](self, values: Mapping[int, T]) -> dict[int, T]:
        return {self.get_world_rank(rank): value for rank, value in values.items()}

    def create_error[E: CellError | Interrupt](
        self, create: Callable[[dict[int, Failure], str], E], advice: str
    ) -> E:
        """Calls `create` with the failures and `advice`, in the numbers that the job's code sees.

        The error's `failures` are keyed by the cluster's ranks.
        """
        world_ranks = list(map(self.get_world_rank, self.ranks))
        if world_ranks != list(self.ranks):
            placement = f"{format_ranks(self.ranks)} of the cluster, as {format_ranks(world_ranks)}"
            advice = f"It ran on {placement}. {advice}".strip()
        error = create(self.key_by_world_rank(self.failures), advice)
        error.failures = dict(sorted(self.failures.items()))
        return error

    def get_payloads(self) -> list[SerializedPayload]:
        """Returns the results of a finished job in rank order, or [] if its task has none."""
        return [payload for rank in self.ranks if (payload := self._results[rank].payload)]

    def get_replica_statuses(self) -> dict[int, dict[ReplicaKey, ReplicaStatus]]:
        return {rank: result.replica_statuses for rank, result in self._results.items()}

    def get_shard_usages(self) -> dict[int, ShardUsage | None]:
        return {self.get_world_rank(r): result.shard_usage for r, result in self._results.items()}

    def post_event(self, event: Event) -> None:
        self._events.put(event)

    def pop_unprocessed_events(self) -> list[Event]:
        return [self._events.get_nowait() for _ in range(self._events.qsize())]

    def process_events(self, *, wait: bool) -> None:
        """Returns after `POLL_SECONDS`, after the last result, or, unless `wait`, when drained."""
        deadline = time.monotonic() + POLL_SECONDS
        while (remaining_seconds := deadline - time.monotonic()) > 0:
            try:
                event = self._events.get(wait, remaining_seconds)
            except Empty:
                return
            self._process_event(event)
            if len(self._results) == len(self.ranks):
                return

    def record_final_status(self, status: Status) -> None:
        """Ends the job's default run with `status`."""
        self._run_collector.finish_job(
            self.default_run,
            self.ranks,
            self._updated_runs,
            status,
            failed_ranks=self.failures.keys() if self.request.runs_user_code else (),
            has_dead_rank=any(map(is_rank_exit, self.failures.values())),
        )

    def _process_event(self, event: Event) -> None:
        rank, message = event
        match message:
            case TextOutput():
                self.observer.on_text(rank, message.stream_name, message.text)
            case DisplayOutput():
                self.observer.on_display(rank, message.message_type, message.content)
            case JobProgress():
                self._record_progress(rank, message)
            case ObjectiveReport() | StopRequest() if self.pruning_arbiter:
                self.pruning_arbiter.handle_message(rank, message)
            case JobResult() if message.job_id == self.id:
                self._record_result(rank, message)
            case JobResult(failure=Failure() as failure) if failure.name != "KeyboardInterrupt":
                summary = summarize_failures({rank: failure})
                self.observer.on_notice(f"In an earlier cell, {summary}")

    def _record_progress(self, rank: int, progress: JobProgress) -> None:
        for run in progress.updated_runs:
            if self._get_source and run not in self._updated_runs:
                self._updated_runs.add(run)
                run.final_status = "interrupted"  # if the run ends before this job does
                run.add_source(self._get_source())
            self.observer.on_run_updated(run)
        if progress.activity:
            self.summary.activity[rank] = progress.activity

    def _record_result(self, rank: int, result: JobResult) -> None:
        if self.pruning_arbiter:
            self.pruning_arbiter.discard_stop_failure(result)
        self._results[rank] = result
        if result.profile:
            self.observer.on_display(rank, PROFILE_TYPE, {"profile": result.profile})
        self.observer.on_rank_finished(rank)
        if self.request.runs_user_code:
            state, activity = get_final_state(result.failure), self.summary.activity
            activity[rank] = activity.get(rank, Activity())._replace(state=state)
            self._run_collector.record_rank_state(self.default_run, rank, state)
        if result.failure:
            self.first_failure_time = min(self.first_failure_time, time.monotonic())
