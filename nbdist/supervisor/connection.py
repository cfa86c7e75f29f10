"""The message connection to a cluster's ranks. It knows which are alive, but nothing of jobs."""

import itertools
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from nbdist.compat.ipyparallel_import import skip_launcher_search
from nbdist.engine.files import READY_FILE
from nbdist.errors import ClusterError
from nbdist.protocol import RankInfo, RankSnapshot
from nbdist.protocol import jobs as messages
from nbdist.system.polling import wait_until
from nbdist.tracking.registry import registry

from .launchers.local import LocalProcesses
from .startup import StartupMonitor

_QUERY_TIMEOUT_SECONDS = 2
_STARTUP_POLL_SECONDS = 0.005
_MAX_OPEN_REQUESTS_PER_RANK = 8  # each rank may run a job of its own


class ClusterConnection:
    """Sends messages to the ranks, and matches replies to their requests.

    Args:
        processes: The cluster's processes, which may still be starting.
        size: The number of ranks.
        startup: Ends the wait for the ranks if they will never answer.
        on_message: Called on the I/O thread with the sender's rank and any message but a reply.
    """

    def __init__(
        self,
        processes: LocalProcesses,
        size: int,
        startup: StartupMonitor,
        on_message: Callable[[int, messages.RankMessage], None],
    ) -> None:
        skip_launcher_search()
        from .client import RankClient  # slow, so it is imported while the processes start

        self.processes = processes
        self.ranks = range(size)
        self.rank_infos: dict[int, RankInfo] = {}
        self._on_message = on_message
        self._is_connected = threading.Event()
        self._request_ids = itertools.count()
        self._replies_by_request_id: dict[int, dict[int, Any]] = {}
        self._announced_dead_ranks: list[int] = []
        while not (processes.directory / READY_FILE).exists():
            startup.raise_if_failed()
            time.sleep(_STARTUP_POLL_SECONDS)
        self._client = RankClient(processes.directory, size, self._dispatch_message)
        try:
            self._perform_handshake(startup)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._client.close()

    def send_message(
        self, ranks: Iterable[int], message: messages.ShellMessage | messages.ControlMessage
    ) -> None:
        self._client.send_message(ranks, message)

    def request_snapshots(self, ranks: Iterable[int]) -> dict[int, RankSnapshot]:
        """Returns a dict that fills as the ranks reply. A rank needs its GIL to do so."""
        request_id, snapshots = self._open_request()
        self.send_message(ranks, messages.SnapshotRequest(request_id))
        return snapshots

    def query_rank(self, rank: int, query: Callable[..., Any], *arguments: Any) -> Any:
        """Returns the result of `query` on the idle `rank`, or None after a timeout."""
        request_id, replies = self._open_request()
        self.send_message([rank], messages.QueryRequest(request_id, query, arguments))
        wait_until(lambda: replies, _QUERY_TIMEOUT_SECONDS)
        return replies.get(rank)

    def post_query(self, rank: int, query: Callable[..., Any], *arguments: Any) -> None:
        """Has `rank` call `query` before its next job, and discards the result."""
        self.send_message([rank], messages.QueryRequest(self._open_request()[0], query, arguments))

    def request_busy_query(self, query: Callable[..., Any]) -> dict[int, Any]:
        """Returns a dict that fills with each rank's result of `query`, also during a job."""
        request_id, replies = self._open_request()
        self.send_message(self.ranks, messages.BusyQueryRequest(request_id, query))
        return replies

    def get_live_ranks(self) -> list[int]:
        if self.processes.describe_cluster_failure():
            return []
        rank_exits = self.processes.get_rank_exits()
        return [rank for rank in self.ranks if rank not in rank_exits]

    def raise_if_cluster_lost(self) -> None:
        if cause := self.processes.describe_cluster_failure():
            raise ClusterError(f"the cluster is lost: {cause}. Run `%distributed restart`.")

    def announce_dead_ranks(self) -> None:
        """Sends a `DeadRanksNotice` to all ranks, if any has died since the previous one."""
        if (dead_ranks := list(self.processes.get_rank_exits())) != self._announced_dead_ranks:
            self.send_message(self.ranks, messages.DeadRanksNotice(dead_ranks))
            self._announced_dead_ranks = dead_ranks

    def _perform_handshake(self, startup: StartupMonitor) -> None:
        """Repeats the request, because ZeroMQ drops messages until both directions connect."""
        while not self._is_connected.is_set():
            startup.raise_if_failed()
            unresponsive_ranks = [rank for rank in self.ranks if rank not in self.rank_infos]
            self.send_message(unresponsive_ranks, messages.InfoRequest())
            self._is_connected.wait(_STARTUP_POLL_SECONDS * len(unresponsive_ranks))
        startup.raise_if_interrupted()

    def _open_request(self) -> tuple[int, dict[int, Any]]:
        """Returns a new request id, and the dict that will receive its replies by rank."""
        request_id = next(self._request_ids)
        expired_id = request_id - _MAX_OPEN_REQUESTS_PER_RANK * len(self.ranks)
        self._replies_by_request_id.pop(expired_id, None)
        return request_id, self._replies_by_request_id.setdefault(request_id, {})

    def _confirm_save(self, rank: int, request: messages.DeliveryAckRequest) -> None:
        registry.saver.flush_runs(request.save_timeout)
        self.send_message([rank], messages.DeliveryAck(request.request_id))

    def _dispatch_message(self, rank: int, message: messages.RankMessage) -> None:
        match message:
            case messages.Reply():
                self._replies_by_request_id.get(message.request_id, {})[rank] = message.value
            case messages.DeliveryAckRequest(save_timeout=0):
                self.send_message([rank], messages.DeliveryAck(message.request_id))
            case messages.DeliveryAckRequest():  # a slow disk must not block the I/O thread
                threading.Thread(
                    target=self._confirm_save, args=(rank, message), daemon=True
                ).start()
            case messages.InfoReply():
                self.rank_infos.setdefault(rank, message.info)
                if len(self.rank_infos) == len(self.ranks):
                    self._is_connected.set()
            case _ if self._is_connected.is_set():
                self._on_message(rank, message)
