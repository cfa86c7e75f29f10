"""Per-job message queue and cached states of remote ranks.

Ranks do not announce their states, which would take a message between every two ranks in every
job. Instead, a rank that has been waiting queries the ranks that it waits for.
"""

import time
from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

from nbdist.core import RankState, RankStateTable

from ..base import Array
from .network import EMPTY_BODY, EXCHANGE, Message, Network

QUERY_INTERVAL_SECONDS = 0.1
ABORT = "abort"
"""The kind of message by which a host leader tells the others that it has aborted a call."""

_QUERY, _REPLY = "query", "reply"
_MAX_SPAN_COUNT = 1 << 14

type AbortCause = Literal["local", "peer"]
"""Whether a rank aborted a call by itself, or because a peer had failed."""


class GroupProgress(NamedTuple):
    """How far a rank has got in one group during one job."""

    call_count: int = 0
    """The number of calls that it has begun."""
    abort_cause: AbortCause | None = None


class RemoteStatus(NamedTuple):
    """A rank's reply to a query, and the local time at which that query was sent."""

    state: RankState = RankState.RUNNING
    progress: GroupProgress = GroupProgress()
    query_time: float = 0.0


class RemoteRankTracker:
    """Stores incoming messages, answers other ranks' status queries, and caches their replies.

    The trackers of a job's own world and of the cluster share one `network`. `addresses` has each
    rank's number in it, and `namespace`, which is "" for the cluster, prefixes the messages' kinds.
    """

    def __init__(
        self,
        network: Network,
        state_table: RankStateTable,
        rank: int,
        addresses: Sequence[int],
        namespace: str,
    ) -> None:
        self.network = network
        self.state_table = state_table
        self.local_progress: dict[tuple[int, str], GroupProgress] = {}
        """By job id and group name. It outlives a group, whose peers may be in their last call."""
        self.inbox: dict[tuple[Any, ...], Message] = {}
        """By the message's key, which starts with a job id, followed by the sender's rank."""
        self.spans: deque[Any] = deque(maxlen=_MAX_SPAN_COUNT)
        """Whole calls, in the format of `RankStateTable.get_spans`, which has only local phases."""
        self._rank = rank
        self._addresses, self._namespace = addresses, namespace
        self._excluded_ranks: frozenset[int] = frozenset()
        self._statuses: dict[tuple[int, str, int], RemoteStatus] = {}
        self._query_times: dict[tuple[int, str, int], float] = {}
        network.handlers |= {
            namespace + EXCHANGE: self._store_message,
            namespace + ABORT: self._store_message,
            namespace + _QUERY: self._answer_query,
            namespace + _REPLY: self._store_reply,
        }
        if not namespace:
            network.start_polling()

    def unregister_handlers(self) -> None:
        for kind in EXCHANGE, ABORT, _QUERY, _REPLY:
            self.network.handlers.pop(self._namespace + kind, None)

    def send_message(
        self, to: int, kind: str, key: Hashable, metadata: Any, body: Array = EMPTY_BODY
    ) -> Message:
        kind = self._namespace + kind
        return self.network.send_message(self._addresses[to], kind, key, metadata, body)

    def exchange_inline(
        self, peers: list[int], key: Hashable, metadata: Any, bodies: list[Array]
    ) -> list[Array] | None:
        """`Network.exchange_inline`, with a body for each of `peers`."""
        addresses = [self._addresses[peer] for peer in peers]
        received = self.network.exchange_inline(
            self._namespace + EXCHANGE, key, metadata, dict(zip(addresses, bodies, strict=True))
        )
        return None if received is None else [received[address] for address in addresses]

    def is_unreachable(self, rank: int) -> bool:
        return self._addresses[rank] in self.network.unreachable_ranks

    def mark_unreachable(self, rank: int) -> None:
        self.network.unreachable_ranks.add(self._addresses[rank])

    def begin_job(self, job_id: int, excluded_ranks: Iterable[int]) -> None:
        """Discards earlier jobs' records. `excluded_ranks` do not run this job."""
        self._excluded_ranks = frozenset(excluded_ranks)
        self.network.discard_unpaired(lambda key: key[0] < job_id)
        tables: list[dict[Any, Any]]
        tables = [self.local_progress, self.inbox, self._statuses, self._query_times]
        for table in tables:
            for key in [key for key in list(table) if key[0] < job_id]:
                table.pop(key, None)

    def poll_status(self, rank: int, group_name: str = "", since: float = 0) -> RemoteStatus:
        """Returns the cached status of `rank`, without waiting.

        Sends a new query unless the last one is recent and was sent after the time `since`.
        """
        key, now = (self.state_table.job_id, group_name, rank), time.monotonic()
        status = self._statuses.get(key, RemoteStatus())
        if rank in self._excluded_ranks:
            return RemoteStatus(RankState.FINISHED, query_time=now)
        if self.is_unreachable(rank):
            return status._replace(state=RankState.DEAD, query_time=now)
        if self._query_times.get(key, 0) <= max(since, now - QUERY_INTERVAL_SECONDS):
            self._query_times[key] = now
            self.send_message(rank, _QUERY, key[:2], now)
        return status

    def _store_message(self, key: Any, message: Message) -> None:
        if key[0] >= self.state_table.job_id:
            self.inbox[(*key, self._addresses.index(message.peer))] = message

    def _answer_query(self, key: Any, query: Message) -> None:
        # Read the state before the progress: once the state is not RUNNING, the progress is final.
        job_id, state = self.state_table.job_id, self.state_table.get_state(self._rank)
        if job_id != key[0] or job_id != self.state_table.job_id:
            state = RankState.FINISHED if job_id > key[0] else RankState.RUNNING
        progress = tuple(self.local_progress.get(key, GroupProgress()))
        sender = self._addresses.index(query.peer)
        self.send_message(sender, _REPLY, key, (state.value, progress, query.metadata))

    def _store_reply(self, key: Any, reply: Message) -> None:
        (job_id, group_name), (state, progress, query_time) = key, reply.metadata
        status = RemoteStatus(RankState(state), GroupProgress(*progress), query_time)
        sender = self._addresses.index(reply.peer)
        self._statuses[job_id, group_name, sender] = self._statuses[job_id, "", sender] = status
