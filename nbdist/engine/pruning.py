"""Ends a pruned trial on this rank, at the same point of the program as on its other ranks.

If every rank logs the objective, that point is the `log` call that was judged. Otherwise it is the
next collective, which the `StopCoordinator` selects, or the next such `log` if that comes first.
"""

import threading
from collections.abc import Callable, Collection

from nbdist.errors import TrialPruned
from nbdist.protocol.jobs import InterruptRequest, JobRequest, RankMessage
from nbdist.protocol.pruning import ObjectiveReport, PruningVerdict, StopRequest
from nbdist.tracking.context import context
from nbdist.tracking.pending import flush_pending_points

from .stop_coordinator import StopCoordinator, count_calls

_PEER_TIMEOUT_SECONDS = 0.5  # a peer may need this rank to continue before it can report


class PruningClient:
    """Sends this rank's reports of the objective, and obeys their verdicts.

    Args:
        send: Sends a message to the supervisor.
        interrupt: Handles an `InterruptRequest`.
        stop_coordinator: Knows whether one has arrived.
    """

    def __init__(
        self,
        send: Callable[[RankMessage], None],
        interrupt: Callable[[InterruptRequest], None],
        stop_coordinator: StopCoordinator,
    ) -> None:
        self._send = send
        self._interrupt = interrupt
        self._stop_coordinator = stop_coordinator
        self._job_id = 0
        self._metric: str | None = None
        self._report_count = self._next_index = 0
        self._stop: PruningVerdict | None = None
        """The verdict of pruning, once this rank has reached its report."""
        self._call_count_at_stop = 0
        self._pruned_job_id = 0
        self._verdicts: dict[tuple[int, int], PruningVerdict] = {}
        """By job id and index. One may arrive before its report, or even before its job."""
        self._condition = threading.Condition()

    def begin_job(self, request: JobRequest) -> None:
        self._job_id, self._metric = request.job_id, request.pruning_metric
        self._report_count, self._next_index, self._stop = 0, 0, None
        context.on_log = self._handle_log if self._metric else None
        with self._condition:
            self._verdicts = {k: v for k, v in self._verdicts.items() if k[0] >= self._job_id}

    def end_job(self) -> None:
        """A thread that logs later must not wait for a verdict."""
        context.on_log = None
        with self._condition:
            self._metric = None
            self._condition.notify_all()

    def deliver_verdict(self, verdict: PruningVerdict) -> None:
        """Runs on the control thread."""
        with self._condition:
            if verdict.is_pruned:
                self._pruned_job_id = verdict.job_id
                if not verdict.stops_at_report:
                    self._interrupt(InterruptRequest(verdict.job_id, is_immediate=False))
            self._verdicts[verdict.job_id, verdict.index] = verdict
            self._condition.notify_all()

    def create_interrupt(self) -> BaseException:
        """Returns the exception that stops the job. A peer's stop may precede the reason for it."""
        if self._metric:
            with self._condition:
                self._condition.wait_for(
                    lambda: self._stop_coordinator.requested_job_id >= self._job_id,
                    _PEER_TIMEOUT_SECONDS,
                )
        return TrialPruned() if self._pruned_job_id == self._job_id else KeyboardInterrupt()

    def _handle_log(self, names: Collection[str]) -> None:
        if (metric := self._metric) is None or metric not in names:
            return
        index = self._report_count
        self._report_count += 1
        if index < self._next_index:
            return
        if self._stop:
            if not self._stop.stops_at_report and count_calls() == self._call_count_at_stop:
                self._send(StopRequest(self._job_id))
        elif not self._should_stop_at(metric, index):
            return
        if threading.current_thread() is threading.main_thread():
            raise TrialPruned
        self._interrupt(InterruptRequest(self._job_id, is_immediate=True))

    def _should_stop_at(self, metric: str, index: int) -> bool:
        flush_pending_points(wait=True)  # the value may be on a GPU
        key, value = (self._job_id, index), context.series_cache[metric][-1]
        for timeout in _PEER_TIMEOUT_SECONDS, None:
            self._send(ObjectiveReport(*key, value, is_overdue=timeout is None))
            with self._condition:
                if self._condition.wait_for(
                    lambda: key in self._verdicts or not self._metric, timeout
                ):
                    break
        if not (verdict := self._verdicts.get(key)):
            return False
        if verdict.is_pruned:
            self._stop, self._call_count_at_stop = verdict, count_calls()
            return verdict.stops_at_report
        self._next_index = verdict.next_index
        return False
