"""Turns a job's first interrupt into a stop of all its ranks at the same point of the program.

The longer an interrupt is pending, the more calls qualify as the stop point:

1. At once: a blocking collective of all of the job's ranks.
2. After `_AGREEMENT_SECONDS`: an asynchronous one, or the blocking call whose index the ranks have
   agreed on. That covers a mesh of subgroups, in which no collective includes all ranks.
3. After `_ANY_CALL_SECONDS`: any collective, so that at least its members stop together.
4. After `STOP_TIMEOUT_SECONDS`, the rank is interrupted wherever it is.
"""

import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field

from nbdist.collectives import stop_points
from nbdist.collectives.group import get_pair_group, list_groups
from nbdist.collectives.stop_points import StopError, StopPolicy
from nbdist.collectives.transports.shared_memory import STOP_CHANNEL_INDEX
from nbdist.collectives.world import get_world
from nbdist.errors import NbdistError
from nbdist.protocol.jobs import STOP_TIMEOUT_SECONDS, InterruptRequest, JobRequest
from nbdist.system.interrupts import is_main_thread
from nbdist.system.partial_jobs import filter_job_ranks

from .interrupts import InterruptHandler

_AGREEMENT_SECONDS = 0.4 * STOP_TIMEOUT_SECONDS
_ANY_CALL_SECONDS = 0.8 * STOP_TIMEOUT_SECONDS


@dataclass
class _PendingStop:
    """The state of one job's first interrupt."""

    request_time: float = field(default_factory=time.monotonic)
    agreement_finished: threading.Event = field(default_factory=threading.Event)
    agreed_call_count: int | None = None
    is_at_agreed_call: bool = False

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self.request_time


class StopCoordinator(StopPolicy):
    """Decides when `interrupts` raises in the jobs of this rank."""

    def __init__(self, interrupts: InterruptHandler) -> None:
        super().__init__()
        self._interrupts = interrupts
        self._job_ranks: list[int] = []
        self._is_coordinated = False
        """Whether the current job runs the user's code on more than one rank."""
        self._stop = _PendingStop()
        self._aligned_job_id = 0
        """The last job that this rank stopped at a point that is common to all of its ranks."""

    def begin_job(self, request: JobRequest) -> None:
        self.external_call_count = 0
        self._job_ranks = list(filter_job_ranks(get_world().ranks))
        self._is_coordinated = request.runs_user_code and len(self._job_ranks) > 1

    def may_differ_from_peers(self, job_id: int) -> bool:
        """Whether the current job, `job_id`, was interrupted elsewhere than at a common point."""
        is_interrupted = self._interrupts.interrupted_job_id == job_id
        return self._is_coordinated and is_interrupted and self._aligned_job_id != job_id

    def request_stop(self, request: InterruptRequest) -> None:
        """Runs on the control thread, possibly before the job's start or after its end."""
        job_id = request.job_id
        is_repeated = job_id <= self.requested_job_id
        if not is_repeated:
            self._stop = _PendingStop()
            self.requested_job_id = job_id
        is_uncoordinated = self._interrupts.job_id == job_id and not self._is_coordinated
        if request.is_immediate or is_repeated or is_uncoordinated:
            self._interrupts.interrupt_job(job_id)
            return
        for group in list_groups():
            group.disable_fast_path()
        for target in self._agree_on_call_count, self._interrupt_after_timeout:
            threading.Thread(target=target, args=[job_id], name="nbdist stop", daemon=True).start()

    def should_stop(self, group_size: int, *, is_pair: bool, is_asynchronous: bool) -> bool:
        stop, includes_all_ranks = self._stop, group_size == len(self._job_ranks) and not is_pair
        if not (self._is_stop_pending() and self._interrupts.can_interrupt()):
            return False
        if is_asynchronous:
            delay_seconds = _AGREEMENT_SECONDS if includes_all_ranks else _ANY_CALL_SECONDS
            return stop.elapsed_seconds >= delay_seconds
        if not is_main_thread():
            return False
        if includes_all_ranks:
            return True
        if stop.elapsed_seconds >= _AGREEMENT_SECONDS and not is_pair:
            # Without this wait, the rank could pass the call that is being agreed on.
            stop.agreement_finished.wait(_ANY_CALL_SECONDS - stop.elapsed_seconds)
            call_count = stop.agreed_call_count
            stop.is_at_agreed_call = call_count is not None and count_calls() >= call_count
        return stop.is_at_agreed_call or stop.elapsed_seconds >= _ANY_CALL_SECONDS

    def handle_stop(self, error: StopError) -> None:
        """A peer's stop point may precede this rank's own `InterruptRequest`."""
        interrupts = self._interrupts
        if is_main_thread() and interrupts.interrupted_job_id < error.job_id == interrupts.job_id:
            is_at_agreed_call = self._is_stop_pending() and self._stop.is_at_agreed_call
            if is_at_agreed_call or error.group_size == len(self._job_ranks):
                self._aligned_job_id = error.job_id
            interrupts.raise_interrupt()

    def handle_failed_call(self) -> None:
        if is_main_thread() and self._is_stop_pending():
            self._interrupts.interrupt_job(self.requested_job_id)

    def _is_stop_pending(self) -> bool:
        interrupts = self._interrupts
        return interrupts.interrupted_job_id < self.requested_job_id == interrupts.job_id

    def _interrupt_after_timeout(self, job_id: int) -> None:
        time.sleep(STOP_TIMEOUT_SECONDS)
        if self._interrupts.interrupted_job_id < job_id == self.requested_job_id:
            self._interrupts.interrupt_job(job_id)

    def _agree_on_call_count(self, job_id: int) -> None:
        """Finds a number of calls that no rank has exceeded. The job's first rank relays it."""
        stop = self._stop
        time.sleep(_AGREEMENT_SECONDS)
        if self._is_stop_pending() and job_id == self.requested_job_id:
            host, (first_rank, *other_ranks) = get_world().host, self._job_ranks
            call_count = count_calls() + 1  # the main thread may be entering a call
            peers = other_ranks if host.rank == first_rank else [first_rank]
            with suppress(NbdistError):  # a rank has left the job
                for peer in peers * 2:  # the first round gathers, and the second broadcasts
                    pair = get_pair_group(host, peer, STOP_CHANNEL_INDEX)
                    call_count = max(pair.exchange_objects(call_count, f"stop of job {job_id}"))
                stop.agreed_call_count = call_count
        stop.agreement_finished.set()


def count_calls() -> int:
    """Ranks that run the same program have the same count at the same point of it."""
    groups = [group for group in list_groups() if group.host.is_current and not group.is_pair]
    own_count = sum(group.transport.call_count for group in groups)
    return own_count + stop_points.policy.external_call_count
