"""Under an MPI launcher, rank 0 is the writer, and the others send to it over MPI."""

import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from itertools import islice

import numpy as np

from nbdist.collectives import world
from nbdist.collectives.transports.mpi.authentication import pickle_signed, unpickle_verified
from nbdist.collectives.transports.mpi.network import MAX_EAGER_BYTES, Message, Network

from ..activity import Activity, ActivityMeter
from ..activity_tracker import ActivityTracker
from ..context import context
from ..deltas import RunDelta, apply_delta
from ..pending import flush_pending_points
from ..registry import registry
from ..run import Run, Status
from ..saver import EXIT_FLUSH_TIMEOUT_SECONDS, FLUSH_TIMEOUT_SECONDS
from .merger import RankMessage, RunMerger
from .relay import Relay, split_bytes

_MESSAGE_KIND = "run updates"
_RECEIVE_INTERVAL_SECONDS = 0.1
_ACTIVITY_INTERVAL_SECONDS = 1
_TRANSFER_POLL_SECONDS = 0.002
_MAX_TRANSFER_POLL_COUNT = 100  # in one interval


class MpiRelay(Relay):
    """Without a `network`, each rank saves a run of its own."""

    def __init__(self, network: Network | None) -> None:
        self._world = world.get_world()
        super().__init__(self._world.rank, self._world.host.launch_id)
        self._network = network
        peer_ranks = range(1, self._world.size) if network else ()
        self._merger = RunMerger(awaited_ranks=peer_ranks) if self.rank == 0 else None
        self._unsent: deque[bytes] = deque()
        self._sent_count = 0
        self._chunks_by_rank: defaultdict[int, deque[Message]] = defaultdict(deque)
        """Each chunk's metadata is the number of chunks of its message."""
        self._received_counts: Counter[int] = Counter()
        self._meter = ActivityMeter(self._world.host.state_table)
        self._next_activity_time = time.monotonic() + _ACTIVITY_INTERVAL_SECONDS
        if network:
            network.handlers[_MESSAGE_KIND] = self._store_chunk
            network.surround_close = self._save_last_updates
            if self.rank == 0 or network.is_thread_safe:  # even if this rank logs nothing
                self._start_thread()
        self._register_exit_handler()

    def publish_run(self, run: Run) -> None:
        if not context.activity_tracker:
            context.activity_tracker = ActivityTracker(self._world.host.state_table, self.rank)
        context.activity_tracker.switch_run(run)
        super().publish_run(run)

    def end_run(self, run: Run, status: Status) -> None:
        """A collective, after which every rank has all points and keys, and rank 0 all messages."""
        points = {series_id: run.get_raw_points(*series_id) for series_id in run.list_series_ids()}
        share = RunDelta(
            run.copy_header()._replace(status="running"),
            points,
            restarts=run.restarts,
            artifacts=list(run.artifacts),
        )
        shares = self._world.exchange_objects(share, "end_run()")
        super().end_run(run, status)
        for rank, peer_share in enumerate(shares):
            if rank != self.rank:
                apply_delta(run, peer_share)
        self._poll_network()
        counts = self._world.exchange_objects(self._sent_count, "end_run()")
        sent_counts = Counter(dict(enumerate(counts)))
        while self._is_transferring() or (self._merger and sent_counts - self._received_counts):
            time.sleep(_TRANSFER_POLL_SECONDS)
            self._relay_updates()
            self._poll_network()
        self._relay_updates()  # waits for the relay's thread, which may be writing files
        registry.saver.flush_runs(FLUSH_TIMEOUT_SECONDS)  # so that any rank may then delete it
        run.files.directory = self._world.exchange_objects(run.files.directory, "end_run()")[0]

    def _is_delivering(self) -> bool:
        """Without MPI's thread support, rank 0 would not receive while this rank waits."""
        self._poll_network()
        is_received = self._network and self._network.is_thread_safe and not self._merger
        return bool(is_received) and self._is_transferring()

    def _get_merger(self) -> RunMerger | None:
        return self._merger

    def _send_message(self, message: RankMessage) -> None:
        if not (self._network and self._network.is_open):
            raise ConnectionError("it has no MPI connection to rank 0, as after MPI.Finalize()")
        self._unsent.append(pickle_signed(message))
        self._sent_count += 1
        self._poll_network()

    def _receive_messages(self) -> list[RankMessage]:
        self._poll_network()
        messages = []
        for rank, chunks in self._chunks_by_rank.items():
            while chunks and len(chunks) >= (chunk_count := chunks[0].metadata):
                if not all(chunk.is_complete for chunk in islice(chunks, chunk_count)):
                    break
                data = b"".join(chunks.popleft().body.data for _ in range(chunk_count))
                messages.append(unpickle_verified(data, rank))
                self._received_counts[rank] += 1
        return messages

    def _finish_transfers(self, has_failed: bool) -> None:
        """Leaving the world closes the network, and otherwise happens in a later exit handler."""
        if context.open_run:  # its loggers must get every rank's points before they are closed
            world.leave_world()

    def _read_activity_without_run(self) -> Activity | None:
        if (now := time.monotonic()) < self._next_activity_time:
            return None
        self._next_activity_time = now + _ACTIVITY_INTERVAL_SECONDS
        return self._meter.read_activity()

    def _wait_for_interval(self) -> None:
        if not self._merger:
            super()._wait_for_interval()
        elif not self._is_receiving():
            time.sleep(_RECEIVE_INTERVAL_SECONDS)
        for _ in range(_MAX_TRANSFER_POLL_COUNT):  # MPI moves data only while both ends poll
            self._poll_network()
            if not (self._is_transferring() or self._is_receiving()):
                break
            time.sleep(_TRANSFER_POLL_SECONDS)

    def _is_receiving(self) -> bool:
        """Whether a long message has begun. Its next header arrives only after the last body."""
        queues = list(self._chunks_by_rank.values())
        with self._lock:
            return any(chunks and len(chunks) < chunks[0].metadata for chunks in queues)

    def _is_transferring(self) -> bool:
        return bool(self._network and self._network.is_open and self._network.has_transfers)

    def _poll_network(self) -> None:
        """Without MPI's thread support, messages wait for the main thread's next call."""
        is_main_thread = threading.current_thread() is threading.main_thread()
        if not (self._network and (self._network.is_thread_safe or is_main_thread)):
            return
        with self._lock:
            while self._unsent:
                chunks = split_bytes(self._unsent.popleft(), MAX_EAGER_BYTES)
                for chunk in chunks:
                    body = np.frombuffer(chunk, np.uint8)
                    self._network.send_message(0, _MESSAGE_KIND, None, len(chunks), body)
            self._network.poll_messages()

    def _store_chunk(self, _key: Hashable, chunk: Message) -> None:
        self._chunks_by_rank[chunk.peer].append(chunk)

    @contextmanager
    def _save_last_updates(self) -> Iterator[None]:
        """Surrounds the network's closing, at exit or in a user's `MPI.Finalize()`."""
        flush_pending_points(wait=True)
        with self._lock:
            self._relay_updates()
            self._poll_network()
            yield
            if self._merger:
                self._relay_updates()
                self._merger.disconnect_ranks(self.rank)
        registry.flush_outputs(EXIT_FLUSH_TIMEOUT_SECONDS)
