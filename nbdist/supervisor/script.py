"""Detects deadlocks in a script under `mpiexec`, where rank 0 runs the detector."""

import itertools
import sys
import threading
import time
from collections.abc import Iterable
from typing import Any

from nbdist.collectives.transports.mpi.network import Message, Network
from nbdist.collectives.world import get_launch, get_world
from nbdist.core import RankState
from nbdist.engine.snapshot import is_waiting_for_peers, take_snapshot
from nbdist.protocol import RankSnapshot
from nbdist.system import exit_status
from nbdist.tracking.script import connect_ranks

from .deadlock import DeadlockDetector

_POLL_INTERVAL_SECONDS = 0.1
_REQUEST, _REPLY, _NOTICE = "snapshot request", "snapshot reply", "deadlock notice"


def start_script_supervisor() -> None:
    """A collective. Deadlock detection needs MPI's thread support, which a user may disable."""
    connect_ranks()
    if network := get_launch().create_network():
        supervisor = _ScriptSupervisor(network)
        threading.Thread(target=supervisor.run_loop, name="nbdist supervisor", daemon=True).start()


class _ScriptSupervisor:
    """Answers rank 0's requests on `network`. On rank 0 it is also a `SnapshotSource`."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._host = get_world().host
        self.ranks = range(self._host.size)
        self._request_ids = itertools.count()
        self._request_id = 0
        self._replies: dict[int, RankSnapshot] = {}
        self._deadlocked_ranks: set[int] = set()
        network.handlers |= {
            _REQUEST: self._send_snapshot,
            _REPLY: self._store_snapshot,
            _NOTICE: self._abort_job,
        }

    def run_loop(self) -> None:
        detector = DeadlockDetector(self)
        while self._network.is_open:
            # Aligned to the wall clock, so that ranks that wait for each other stall together.
            time.sleep(_POLL_INTERVAL_SECONDS - time.time() % _POLL_INTERVAL_SECONDS)
            self._network.poll_messages()
            if self._host.rank == 0:
                detector.poll_ranks(self.ranks)
                self._report_deadlock(detector)

    def request_snapshots(self, ranks: Iterable[int]) -> dict[int, RankSnapshot]:
        self._request_id, self._replies = next(self._request_ids), {}
        for rank in ranks:
            self._network.send_message(rank, _REQUEST, self._request_id, None)
        return self._replies

    def _report_deadlock(self, detector: DeadlockDetector) -> None:
        ranks = detector.get_deadlocked_ranks()
        if not self._deadlocked_ranks.issuperset(ranks):
            self._deadlocked_ranks.update(ranks)
            sys.stderr.write(f"nbdist: the script {detector.describe_deadlock(ranks)}\n")
            for rank in ranks:
                self._network.send_message(rank, _NOTICE, 0, None)

    def _send_snapshot(self, request_id: Any, request: Message) -> None:
        if is_waiting_for_peers():  # otherwise a snapshot would only cost time
            self._network.send_message(request.peer, _REPLY, request_id, take_snapshot())

    def _store_snapshot(self, request_id: Any, reply: Message) -> None:
        if request_id == self._request_id:
            self._replies[reply.peer] = reply.metadata

    def _abort_job(self, _key: Any, _notice: Message) -> None:
        exit_status.failed_at_exit = True  # even if the error is raised on another thread
        self._host.state_table.end_job(RankState.DEADLOCKED)
