"""Starts a job's next ranks in advance, since a start and `import torch` take seconds."""

import threading
from contextlib import suppress

from nbdist.engine.process_state import ImportState, describe_standby, prepare_standby
from nbdist.errors import ClusterError
from nbdist.supervisor.job import POLL_SECONDS
from nbdist.supervisor.supervisor import Supervisor
from nbdist.system.interrupts import InterruptGuard
from nbdist.system.polling import wait_until

_FIRST_INTERVAL_SECONDS = 1.0  # so a short job starts no standby
_REPLY_TIMEOUT_SECONDS = 3
_INTERVAL_GROWTH = 1.25
_MAX_INTERVAL_SECONDS = 30


class Standby:
    """A second set of ranks, which imports the libraries that the `active` ones import.

    They run no job and hold no variables, so they never initialize a GPU.
    """

    def __init__(self, active: Supervisor) -> None:
        self._active = active
        self._supervisor: Supervisor | None = None
        self._start_interrupts = InterruptGuard(redeliver=False)
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._run_loop, name="nbdist standby", daemon=True)
        self._thread.start()

    def take_supervisor(self, interrupts: InterruptGuard) -> Supervisor | None:
        """Waits for a start in progress. The caller owns the result, which has no dead rank."""
        self._is_closed.set()
        while self._thread.is_alive():
            interrupts.raise_if_interrupted()
            self._thread.join(POLL_SECONDS)
        supervisor = self._supervisor
        if supervisor and supervisor.get_idle_ranks() == list(supervisor.ranks):
            self._supervisor = None
            return supervisor
        return None

    def close(self) -> None:
        """Kills the ranks, unless they have been taken."""
        self._is_closed.set()
        self._start_interrupts.record_interrupt()
        self._thread.join()
        self._kill_ranks()

    def _kill_ranks(self) -> None:
        if self._supervisor:
            self._supervisor.kill_ranks()
            self._supervisor = None

    def _fetch_imports(self) -> dict[int, ImportState | None]:
        replies = self._active.request_busy_query(describe_standby)
        wait_until(
            lambda: len(replies) == len(self._active.ranks) or self._is_closed.is_set(),
            _REPLY_TIMEOUT_SECONDS,
        )
        return replies.copy()

    def _run_loop(self) -> None:
        interval_seconds, sent_imports = _FIRST_INTERVAL_SECONDS, dict[int, ImportState | None]()
        # A restart without a standby reports why no ranks can start.
        with suppress(ClusterError, KeyboardInterrupt):
            while not self._is_closed.wait(interval_seconds):
                interval_seconds = min(interval_seconds * _INTERVAL_GROWTH, _MAX_INTERVAL_SECONDS)
                replies = self._fetch_imports()
                if None in replies.values():  # the job needs the memory
                    self._kill_ranks()
                    return
                if replies and not self._supervisor:
                    self._supervisor = Supervisor(
                        self._active.settings, self._active, True, self._start_interrupts
                    )
                for rank, imports in replies.items():
                    if self._supervisor and imports != sent_imports.get(rank):
                        self._supervisor.post_query(rank, prepare_standby, imports)
                        sent_imports[rank] = imports
