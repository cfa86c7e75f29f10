"""Makes one verdict for each report of a trial's objective, for all of its ranks."""

import math
import time
from collections.abc import Callable, Sequence

from nbdist.errors import TrialPruned
from nbdist.protocol.jobs import ControlMessage, InterruptRequest, JobResult
from nbdist.protocol.pruning import ObjectiveReport, PruningVerdict, StopRequest
from nbdist.protocol.search import TrialPruning
from nbdist.tracking.summaries import compute_mean

_DENSE_REPORT_COUNT = 16  # each of the first reports gets a verdict
_MIN_INTERVAL_SECONDS = 0.05  # between later verdicts, each of which costs the ranks a round trip
_MIN_INTERVAL_FRACTION = 1 / 256  # of the trial's age, since a verdict costs more with each one
_MAX_TIMEOUT_COUNT = 2  # after these, a late rank is no longer awaited
_STOP_FAILURE_NAMES = TrialPruned.__name__, "PeerError", "KeyboardInterrupt"


class PruningArbiter:
    """Judges the mean of the ranks' values. It runs on the thread of its job.

    Args:
        pruning: The trial and its search.
        ranks: The job's ranks in the cluster.
        send: Sends a message to all of them.
    """

    def __init__(
        self, pruning: TrialPruning, ranks: Sequence[int], send: Callable[[ControlMessage], None]
    ) -> None:
        self.is_pruned = False
        self._search, self._number = pruning
        self._ranks = ranks
        self._send = send
        self._reporting_ranks = {ranks[rank] for rank in self._search.reporting_ranks}
        self._awaited_ranks = set(self._reporting_ranks or ranks)
        self._timeout_count = 0
        self._values: dict[int, float] = {}
        """By rank, for the report that awaits its verdict."""
        self._judged_index = -1
        self._start_time = self._verdict_time = time.monotonic()

    def handle_message(self, rank: int, message: ObjectiveReport | StopRequest) -> None:
        if isinstance(message, StopRequest):
            self._send(InterruptRequest(message.job_id, is_immediate=True))
            return
        self._reporting_ranks.add(rank)
        if self._timeout_count < _MAX_TIMEOUT_COUNT:
            self._awaited_ranks.add(rank)
        if self.is_pruned or message.index <= self._judged_index:
            return
        self._values[rank] = message.value
        if message.is_overdue:
            self._timeout_count += 1
            self._awaited_ranks.intersection_update(self._values)
        if self._awaited_ranks.issubset(self._values):
            self._send_verdict(message.job_id, message.index)

    def discard_stop_failure(self, result: JobResult) -> None:
        """Removes from `result` what follows from pruning: its exception, and unfinished passes."""
        if self.is_pruned:
            result.shard_usage = None
            if result.failure and result.failure.name in _STOP_FAILURE_NAMES:
                result.failure = None

    def _send_verdict(self, job_id: int, index: int) -> None:
        value = compute_mean([value for _, value in sorted(self._values.items())])
        next_index = self._select_next_index(index)
        self.is_pruned = self._search.should_prune(self._number, index, value)
        stops_at_report = self._reporting_ranks.issuperset(self._ranks)
        self._send(PruningVerdict(job_id, index, next_index, self.is_pruned, stops_at_report))
        self._values, self._judged_index, self._verdict_time = {}, index, time.monotonic()

    def _select_next_index(self, index: int) -> int:
        """Strides are powers of two, so that trials of unlike speeds have indices in common."""
        if index < _DENSE_REPORT_COUNT:
            return index + 1
        now = time.monotonic()
        reports_per_second = (index - self._judged_index) / (now - self._verdict_time)
        interval = max(_MIN_INTERVAL_SECONDS, (now - self._start_time) * _MIN_INTERVAL_FRACTION)
        stride = 1 << min(
            (math.ceil(interval * reports_per_second) - 1).bit_length(), index.bit_length() - 2
        )
        return (index // stride + 1) * stride
