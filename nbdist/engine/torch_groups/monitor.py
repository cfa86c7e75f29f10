"""Applies the start and end of each job, and the peers' states, to a rank's guarded groups."""

import math
import threading
import time
import traceback

lazy import torch.distributed as dist
lazy from torch.optim.optimizer import register_optimizer_step_pre_hook

from nbdist.collectives.diagnosis import get_call_site
from nbdist.collectives.host import Host
from nbdist.compat.torch_groups import is_connection_error
from nbdist.system.interrupts import is_interrupt_deferred

from .guard import GroupGuard, complete_aborts

_POLL_INTERVAL_SECONDS = 0.05
_STATE_TIMEOUT_SECONDS = 1.5  # after a lost connection, for the peer's state to arrive
_INTERRUPT_TIMEOUT_SECONDS = 1.5  # a call that blocks in C++ does not see a signal


class GroupMonitor:
    """Does nothing in a job that makes no call on a guarded group."""

    def __init__(self, host: Host) -> None:
        self.default_guard: GroupGuard | None = None
        self._host = host
        self._active_guards: list[GroupGuard] = []
        """Those whose groups the current job has used."""
        self._lock = threading.Lock()
        """Keeps the polling thread from aborting a group after its job has ended."""
        self._thread: threading.Thread | None = None
        self._abort_deadlines: dict[int, float] = {}
        """By job id, for an interrupted job."""
        self._failed_job_count = 0

    def begin_job(self) -> None:
        """Completes an abort or a `destroy_process_group` that only some ranks have reached."""
        if self._failed_job_count != self._host.failed_job_count:
            self._failed_job_count = self._host.failed_job_count
            complete_aborts()
            guard = self.default_guard
            if guard and guard.is_default_group() and guard.is_destroyed_on_peer():
                dist.destroy_process_group()

    def add_active_guard(self, guard: GroupGuard) -> None:
        self._active_guards.append(guard)
        if not self._thread:
            self._thread = threading.Thread(target=self._poll_peers, daemon=True)
            self._thread.start()
            register_optimizer_step_pre_hook(self._wait_before_update)

    def record_interrupt(self, job_id: int) -> None:
        """Schedules the abort of the groups, in case all of their ranks are blocked in a call."""
        if job_id not in self._abort_deadlines:
            self._abort_deadlines = {job_id: time.monotonic() + _INTERRUPT_TIMEOUT_SECONDS}

    def wait_for_collectives(self) -> None:
        for guard in self._active_guards:
            guard.wait_for_collectives()

    def end_job(self, has_failed: bool) -> None:
        """Must precede the state FINISHED."""
        with self._lock:
            guards, self._active_guards = self._active_guards, []
        for guard in guards:
            if has_failed:
                guard.abort_group()
            guard.publish_call_counts()
        if self.default_guard and not self.default_guard.is_default_group():
            self.default_guard.publish_destruction()
            self.default_guard = None

    def translate_error(self, error: BaseException) -> BaseException:
        """Returns a `PeerError` in place of an `error` that only reports a peer's absence."""
        if not (self._active_guards and is_connection_error(error)):
            return error
        call_site = get_call_site(reversed(list(traceback.walk_tb(error.__traceback__))))
        deadline = time.monotonic() + _STATE_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            for guard in self._active_guards:
                if peer_error := guard.create_peer_error(call_site):
                    return peer_error.with_traceback(error.__traceback__)
            time.sleep(_POLL_INTERVAL_SECONDS)
        return error

    def _wait_before_update(self, *_: object) -> None:
        for guard in self._active_guards:
            guard.wait_before_update()

    def _poll_peers(self) -> None:
        while True:
            time.sleep(_POLL_INTERVAL_SECONDS)
            with self._lock:
                self._abort_blocked_groups()

    def _abort_blocked_groups(self) -> None:
        deadline = self._abort_deadlines.get(self._host.state_table.job_id, math.inf)
        for guard in self._active_guards:
            if time.monotonic() > deadline and not is_interrupt_deferred():
                guard.abort_group()
            guard.abort_if_peer_is_absent()
