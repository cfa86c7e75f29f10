"""Decides when a running job is interrupted, aborted, reported as slow or abandoned."""

import math
import time

from nbdist.protocol.jobs import STOP_TIMEOUT_SECONDS, DeadlockNotice, InterruptRequest

from .connection import ClusterConnection
from .deadlock import DeadlockDetector
from .failures import summarize_failures
from .job import Job
from .stacks import list_suspended_ranks

INTERRUPT_TIMEOUT_SECONDS = 3
_TRACEBACK_TIMEOUT_SECONDS = 20  # extra, for an interrupted rank that formats a long traceback
_STALL_TIMEOUT_SECONDS = 4  # without progress, after a peer has failed
_FAILURE_NOTICE_SECONDS = 2  # after a failure, if other ranks are still running
_SLOW_NOTICE_SECONDS = 10  # without progress, while a rank waits


class JobWatchdog:
    """Monitors one job from the moment that its request is sent."""

    def __init__(self, job: Job, connection: ClusterConnection) -> None:
        self.abort_reason = ""
        """Completes "the cell ..." after a timeout or deadlock."""
        self._job = job
        self._connection = connection
        self._detector = DeadlockDetector(connection, job.get_world_rank)
        remaining_seconds = (job.timeout_seconds or math.inf) - job.elapsed_seconds
        self._timeout_deadline = time.monotonic() + remaining_seconds
        self._abandon_deadline = math.inf
        self._forwarded_interrupt_count = 0
        self._has_reported_failure = False
        self._slow_notice_seconds = _SLOW_NOTICE_SECONDS

    def should_abandon_job(self) -> bool:
        """Whether to stop waiting for the pending ranks, and leave them running."""
        are_ending = all(map(self._detector.is_ending, self._job.pending_ranks))
        return time.monotonic() > self._abandon_deadline + _TRACEBACK_TIMEOUT_SECONDS * are_ending

    def forward_interrupts(self, interrupt_count: int) -> None:
        """Interrupts the pending ranks if `interrupt_count` has grown since the previous call."""
        if interrupt_count > self._forwarded_interrupt_count:
            self._forwarded_interrupt_count = interrupt_count
            self._interrupt_ranks(is_immediate=interrupt_count > 1)

    def check_timeout(self) -> None:
        if time.monotonic() > self._timeout_deadline:
            self._timeout_deadline = math.inf
            self.abort_reason = f"timed out after {self._job.timeout_seconds:g} s"
            self._interrupt_ranks(is_immediate=False)

    def check_progress(self) -> None:
        """The job must have a pending rank."""
        pending_ranks = self._job.pending_ranks
        self._detector.poll_ranks(pending_ranks)
        self._abort_if_deadlocked()
        self._check_peers_of_failed_rank(pending_ranks)
        self._report_slow_ranks(pending_ranks)

    def _describe_ranks(self, ranks: list[int]) -> str:
        return self._detector.describe_ranks(ranks, list_suspended_ranks(self._connection, ranks))

    def _interrupt_ranks(self, *, is_immediate: bool) -> None:
        delay_seconds = 0 if is_immediate else STOP_TIMEOUT_SECONDS
        deadline = time.monotonic() + delay_seconds + INTERRUPT_TIMEOUT_SECONDS
        self._abandon_deadline = min(self._abandon_deadline, deadline)
        request = InterruptRequest(self._job.id, is_immediate)
        self._connection.send_message(self._job.pending_ranks, request)

    def _abort_if_deadlocked(self) -> None:
        if not self.abort_reason and (ranks := self._detector.get_deadlocked_ranks()):
            self.abort_reason = self._detector.describe_deadlock(ranks)
            self._connection.send_message(ranks, DeadlockNotice(self._job.id))

    def _check_peers_of_failed_rank(self, pending_ranks: list[int]) -> None:
        seconds_since_failure = time.monotonic() - self._job.first_failure_time
        stall_seconds = min(map(self._detector.get_stall_seconds, pending_ranks))
        if min(seconds_since_failure, stall_seconds) > _STALL_TIMEOUT_SECONDS:
            # They may be waiting for the failed rank in MPI or Gloo, or merely be slow. So the
            # kernel stops waiting, but does not interrupt them.
            self._abandon_deadline = -math.inf
        elif seconds_since_failure > _FAILURE_NOTICE_SECONDS and not self._has_reported_failure:
            self._has_reported_failure = True
            summary = summarize_failures(self._job.key_by_world_rank(self._job.failures))
            table = self._describe_ranks(pending_ranks)
            self._job.observer.on_notice(f"Already {summary}. Interrupt to stop:\n{table}")

    def _report_slow_ranks(self, pending_ranks: list[int]) -> None:
        has_finished_rank = len(pending_ranks) < len(self._job.ranks)
        ranks = [r for r in pending_ranks if has_finished_rank or self._detector.is_waiting(r)]
        seconds = max(map(self._detector.get_stall_seconds, ranks), default=0)
        if seconds > self._slow_notice_seconds:
            self._slow_notice_seconds = math.ceil(seconds * 3)
            table = self._describe_ranks(pending_ranks)
            self._job.observer.on_notice(f"Still running after {seconds:.0f} s:\n{table}")
