"""Runs a stream of jobs on disjoint sets of ranks, for a sweep or `Cluster.map`."""

import contextvars
import threading
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import batched
from queue import Empty, Queue
from typing import Any

from nbdist.errors import CellError, ClusterError
from nbdist.protocol.service import JobSpec
from nbdist.serialization import SerializedPayload
from nbdist.supervisor.failures import Interrupt, select_root_causes
from nbdist.supervisor.job import POLL_SECONDS, JobContext
from nbdist.supervisor.observer import JobObserver
from nbdist.system.interrupts import InterruptGuard
from nbdist.system.rank_format import format_rank_count, format_ranks, group_ranks_by_value
from nbdist.tracking.run import Run

from .interface import JOB_STOP_TIMEOUT_SECONDS, ClusterService

_LIVE_STATES = ("idle", "busy")

type Work = Callable[[Partition], bool]
"""Runs the next job on a partition, or returns False if none is left."""


def split_ranks(host_by_rank: Mapping[int, str], partition_size: int) -> list[tuple[int, ...]]:
    """Returns as many partitions as possible. Only each host's remainder joins other hosts'."""
    ordered_ranks, remainders = [], []
    for ranks in group_ranks_by_value(host_by_rank).values():
        count = len(ranks) - len(ranks) % partition_size
        ordered_ranks += ranks[:count]
        remainders += ranks[count:]
    batches = batched(ordered_ranks + remainders, partition_size, strict=False)
    return [tuple(sorted(batch)) for batch in batches if len(batch) == partition_size]


@dataclass
class Partition:
    """The ranks of one worker thread."""

    ranks: tuple[int, ...]
    _pool: PartitionPool
    has_failed_job: bool = False

    def run_job(self, spec: JobSpec, observer: JobObserver) -> list[SerializedPayload]:
        """Like `Supervisor.run_job`. `observer` is called on this thread, and so must not draw."""
        try:
            return self._pool.run_job(spec, observer)
        except BaseException:
            self.has_failed_job = True
            raise


class QueuedObserver:
    """A thread-safe `JobObserver`, which passes output on to the observer of `pool`'s client."""

    def __init__(self, pool: PartitionPool) -> None:
        self._post_call = pool.post_call
        self._target = pool.context.observer

    def on_text(self, rank: int, stream_name: str, text: str, /) -> None:
        self._post_call(partial(self._target.on_text, rank, stream_name, text))

    def on_display(self, rank: int, message_type: str, content: dict[str, Any], /) -> None:
        self._post_call(partial(self._target.on_display, rank, message_type, content))

    def on_notice(self, text: str) -> None:
        self._post_call(partial(self._target.on_notice, text))

    def on_run_updated(self, run: Run) -> None:
        self._post_call(partial(self._target.on_run_updated, run))

    def on_rank_finished(self, rank: int) -> None:
        """The rank may get another job."""

    def on_tick(self) -> None:
        """The pool has its own timer."""

    def flush_output(self) -> None:
        self._post_call(self._target.flush_output)

    def close(self) -> None:
        """The target outlives each job."""


class PartitionPool:
    """Splits the live ones of `ranks` into partitions, each with a thread that pulls work.

    Raises:
        ClusterError: Fewer than `partition_size` of `ranks` are alive.
    """

    def __init__(
        self,
        service: ClusterService,
        ranks: Collection[int],
        partition_size: int,
        context: JobContext,
    ) -> None:
        self.context = context
        self._service = service
        self._partition_size = partition_size
        self._host_by_rank = {
            status.rank: status.host
            for status in service.get_rank_statuses()
            if status.rank in ranks and status.state in _LIVE_STATES
        }
        self.ranks = list(self._host_by_rank)
        self.partition_count = len(self._host_by_rank) // partition_size
        if not self.partition_count:
            raise self._create_shortage_error(set(ranks) - self._host_by_rank.keys())
        self._lock = threading.RLock()
        self._calls: Queue[Callable[[], object] | None] = Queue()
        """None wakes the calling thread."""
        self._free_ranks = set(self._host_by_rank)
        """Those with no worker, including dead and stuck ones."""
        self._has_work = True
        self._failure_count = 0
        self._job_interrupts: set[InterruptGuard] = set()
        self._error: BaseException | None = None
        self._last_exit_time = time.monotonic()
        self.observer = QueuedObserver(self)

    @property
    def is_stopping(self) -> bool:
        return self._error is not None

    def post_call(self, function: Callable[[], object]) -> None:
        """Has the thread of `run_workers` call `function`."""
        self._calls.put(function)

    def wake_caller(self) -> None:
        """Has the thread of `run_workers` call `on_tick` without delay."""
        self._calls.put(None)

    def run_workers(self, work: Work, on_tick: Callable[[], None] = lambda: None) -> None:
        """Calls `work` for each free partition until it returns False, and shows the output.

        This thread calls `on_tick` several times a second, also while it stops.

        Raises:
            Interrupt: The client or a job was interrupted.
            ClusterError: Too few ranks are left to call `work`.
            BaseException: Whatever `work` or a posted call raised, once all jobs have ended.
        """
        with self.context.interrupts as interrupts:
            forwarded_count = 0
            is_running = True
            while is_running or not self._calls.empty():
                try:
                    if interrupts.count > forwarded_count:
                        forwarded_count = interrupts.count
                        self._error = self._error or Interrupt({}, "")
                        self._interrupt_jobs()
                    is_running = self._supervise_workers(work)
                    on_tick()
                    self._process_calls(wait=is_running)
                    self.context.observer.on_tick()
                except BaseException as error:
                    self._stop_workers(error)
                    is_running = self._has_workers()
        if self._error:
            raise self._error

    def run_job(self, spec: JobSpec, observer: JobObserver) -> list[SerializedPayload]:
        interrupts = InterruptGuard(redeliver=False)
        context = JobContext(observer, interrupts, self.context.read_answer)
        wait_for_job = self._service.submit_job(spec, context)
        with self._lock:
            self._job_interrupts.add(interrupts)
            if self.is_stopping:
                interrupts.record_interrupt()
        try:
            return wait_for_job()
        except CellError as error:
            causes = {failure.name for failure in select_root_causes(error.failures).values()}
            if causes != {"KeyboardInterrupt"} or error.abort_reason:
                raise
            interrupt = Interrupt(error.failures, "")  # by `Cluster.interrupt`
            self._stop_workers(interrupt)
            raise interrupt from None
        finally:
            with self._lock:
                self._job_interrupts.discard(interrupts)

    def _has_workers(self) -> bool:
        return len(self._free_ranks) < len(self._host_by_rank)

    def _supervise_workers(self, work: Work) -> bool:
        """Starts workers on ranks that have become idle. Returns whether to keep waiting."""
        with self._lock:
            if self._has_work and not self.is_stopping:
                self._start_workers(work)
                if not self._has_workers():
                    self._require_recoverable_ranks()
                return True
            return self._has_workers()

    def _require_recoverable_ranks(self) -> None:
        statuses = self._service.get_rank_statuses()
        states = {s.rank: s.state for s in statuses if s.rank in self._host_by_rank}
        live_count = sum(state in _LIVE_STATES for state in states.values())
        is_late = time.monotonic() > self._last_exit_time + JOB_STOP_TIMEOUT_SECONDS
        if is_late or live_count < self._partition_size:
            raise self._create_shortage_error([r for r in states if states[r] != "idle"])

    def _start_workers(self, work: Work) -> None:
        if len(self._free_ranks) < self._partition_size:
            return
        ranks = sorted(self._free_ranks.intersection(self._service.get_idle_ranks()))
        host_by_rank = {rank: self._host_by_rank[rank] for rank in ranks}
        for partition_ranks in split_ranks(host_by_rank, self._partition_size):
            threading.Thread(
                target=self._run_worker,
                args=(Partition(partition_ranks, self), work),
                name="nbdist partition",
                daemon=True,
                context=contextvars.copy_context(),  # which decides where its prints go
            ).start()
            self._free_ranks.difference_update(partition_ranks)

    def _run_worker(self, partition: Partition, work: Work) -> None:
        """Ends after a failed job, which may have cost ranks, and may have returned its work."""
        failure_count = self._failure_count
        try:
            while not (partition.has_failed_job or self.is_stopping) and work(partition):
                failure_count = self._failure_count
            if partition.has_failed_job:  # it may have left ranks running
                self._service.interrupt_busy_ranks(partition.ranks)
        except BaseException as error:
            self._stop_workers(error)
        with self._lock:
            self._free_ranks.update(partition.ranks)
            self._last_exit_time = time.monotonic()
            self._failure_count += partition.has_failed_job
            self._has_work = failure_count != self._failure_count
            if self._has_work and not self.is_stopping:
                with suppress(ClusterError):  # the calling thread then gets the same error
                    self._start_workers(work)
        self.wake_caller()

    def _process_calls(self, *, wait: bool) -> None:
        deadline = time.monotonic() + POLL_SECONDS
        with suppress(Empty):
            while (remaining_seconds := deadline - time.monotonic()) > 0:
                if not (function := self._calls.get(wait, remaining_seconds)):
                    return
                function()

    def _stop_workers(self, error: BaseException) -> None:
        with self._lock:
            if not self._error:
                self._error = error
                self._interrupt_jobs()
            elif isinstance(error, Interrupt) and isinstance(self._error, Interrupt):
                self._error = Interrupt(self._error.failures | error.failures, "")

    def _interrupt_jobs(self) -> None:
        with self._lock:
            for interrupts in self._job_interrupts:
                interrupts.record_interrupt()

    def _create_shortage_error(self, unavailable_ranks: Collection[int]) -> ClusterError:
        cause = "use more ranks, or fewer for each job"
        if unavailable_ranks:
            cause = (
                f"dead or stuck: {format_ranks(sorted(unavailable_ranks))}. "
                "`%distributed restart --keep-all` continues on new ranks."
            )
        count = format_rank_count(self._partition_size)
        return ClusterError(f"each job needs {count}, but fewer are available; {cause}")
