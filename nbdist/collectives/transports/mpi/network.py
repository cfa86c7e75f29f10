"""Messages between ranks, built on MPI's nonblocking sends and receives.

MPI's collectives cannot be cancelled, and its waits occupy a CPU and ignore interrupts. A waiting
thread therefore polls, and sleeps between polls. A background thread polls too, so that every
message is received, even one for an aborted call, and so that a busy rank still answers queries.
"""

import functools
import itertools
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nbdist.system.allocator import retain_freed_memory

from ..base import Array
from .authentication import pickle_signed, unpickle_verified

EXCHANGE = "exchange"
"""Ends the kind of two messages that two ranks send each other under the same key."""
EMPTY_BODY: Array = np.empty(0, np.uint8)

_HEADER_TAG = 0
_BODY_TAGS = range(1, 32767)  # MPI guarantees no higher tags
_LENGTH_BYTES = 4
MAX_INLINE_BYTES = 4096  # so that a packet is sent eagerly, and receiving it cannot block
MAX_EAGER_BYTES = 1 << 17  # a larger body is deferred
_CHUNK_BYTES = 1 << 30  # Open MPI's counts have 32 bits
_IDLE_POLL_INTERVAL_SECONDS = 0.02
_BUSY_POLL_SECONDS = 30e-6  # a poll that takes longer has moved data
_YIELD_SECONDS = 300e-6
_MAX_TRANSFER_SLEEP_SECONDS = 300e-6
_MAX_SLEEP_SECONDS = 0.002
_TRANSFER_STALL_SECONDS = 1
_UNPAIRED_TIMEOUT_SECONDS = 30
_CLOSE_TIMEOUT_SECONDS = 10


@dataclass(eq=False)
class Message:
    """A message to or from the rank `peer`, and the state of its transfer."""

    peer: int
    metadata: Any
    body: Array
    tag: int
    is_deferred: bool = False
    """Whether the body's transfer waits for the opposite message of its exchange."""
    requests: list[Any] = field(default_factory=list)
    is_complete: bool = False


class Network:
    """Sends messages on the MPI communicator `comm`, and dispatches those that it receives."""

    def __init__(self, comm: Any) -> None:
        from mpi4py import MPI

        self.handlers: dict[str, Callable[[Hashable, Message], None]] = {}
        """By kind, what is called with a message's key and the message when its header arrives."""
        self.unreachable_ranks: set[int] = set()
        self._mpi, self._comm, self._status = MPI, comm, MPI.Status()
        self.surround_close: Callable[[], AbstractContextManager[None]] | None = None
        """If set, it encloses `close`, and the messages that `close` receives are dispatched."""
        self.is_thread_safe: bool = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        self._tags = itertools.cycle(_BODY_TAGS)
        self._in_flight: list[Message] = []
        """Keeps messages' memory alive until MPI has finished with it, even after an abort."""
        self._unpaired: dict[tuple[Any, int], tuple[Message, float]] = {}
        """By key and peer, the first message of an exchange and the time when it was seen."""
        self._lock = threading.RLock()
        self.is_open = True
        self._sent_header_counts = [0] * comm.size
        self._received_header_count = 0
        self._background_error: Exception | None = None
        self._last_poll_time = self._last_progress_time = 0.0

    @property
    def has_transfers(self) -> bool:
        return bool(self._in_flight)

    def start_polling(self) -> None:
        retain_freed_memory()
        threading.Thread(target=self._run_poll_loop, name="nbdist network", daemon=True).start()

    def close(self) -> None:
        """A collective that completes all transfers, since MPI warns about unreceived messages."""
        with (self.surround_close or nullcontext)(), self._lock:
            self.is_open = False
            header_counts = np.array(self._sent_header_counts)
            self._comm.Alltoall(self._mpi.IN_PLACE, header_counts)
            header_count = header_counts.sum()
            start_time = time.monotonic()
            while self._in_flight or self._received_header_count < header_count:
                # An interrupt or an error may have left one side of a transfer unposted.
                if time.monotonic() > start_time + _CLOSE_TIMEOUT_SECONDS:
                    return
                self._advance_transfers()
                self.sleep_between_polls(start_time)

    def send_message(
        self, to: int, kind: str, key: Hashable, metadata: Any, body: Array = EMPTY_BODY
    ) -> Message:
        """Starts a send. `body` is a byte array, and must not change until `is_complete`."""
        is_inline = len(body) <= MAX_INLINE_BYTES
        tag = _HEADER_TAG if is_inline else next(self._tags)
        message = Message(to, metadata, body, tag, len(body) > MAX_EAGER_BYTES)
        header = _encode_header(kind, key, metadata, None if is_inline else (len(body), tag))
        with self._lock:
            if not self.is_open:
                return message
            self._send_header(message, header + body.tobytes() if is_inline else header)
            if not (is_inline or message.is_deferred):
                self._send_body(message)
            if kind.endswith(EXCHANGE):
                self._pair_exchange(key, message, is_outgoing=True)
        return message

    def exchange_inline(
        self, kind: str, key: Hashable, metadata: Any, bodies: dict[int, Array]
    ) -> dict[int, Array] | None:
        """Sends each peer its inline body, and returns theirs if they arrive next and promptly.

        A matching message has the same header as ours, so it is neither verified nor unpickled.
        After None, the peers' messages are dispatched as usual.
        """
        header, packets = _encode_header(kind, key, metadata, None), dict[int, bytearray]()
        sent = [Message(peer, metadata, body, _HEADER_TAG) for peer, body in bodies.items()]
        deadline, is_matching = time.monotonic() + _YIELD_SECONDS, True
        with self._lock:
            if not self.is_open:  # MPI may be finalized
                return None
            try:
                for message in sent:
                    self._send_header(message, header + message.body.tobytes())
                while is_matching and len(packets) < len(sent):
                    if packet := self._receive_packet():
                        source = self._status.source
                        if is_matching := source in bodies and packet.startswith(header):
                            packets[source] = packet
                        else:
                            self._dispatch_packet(packet, source)
                    else:
                        os.sched_yield()
                        is_matching = time.monotonic() < deadline
            finally:
                if len(packets) < len(sent):
                    for message in sent:
                        if message.requests:  # without our header, a peer sends no deferred body
                            self._pair_exchange(key, message, is_outgoing=True)
                    for source, packet in packets.items():
                        self._dispatch_packet(packet, source)
            self._advance_transfers()  # an abort may follow a body
            self._last_poll_time = deadline
        if len(packets) < len(sent):
            return None
        return {peer: np.frombuffer(p[len(header) :], np.uint8) for peer, p in packets.items()}

    def discard_unpaired(self, is_stale: Callable[[Any], bool]) -> None:
        """Drops aborted exchanges with a stale key, once the other half cannot be in transit."""
        with self._lock:
            for (key, peer), (_, seen_time) in list(self._unpaired.items()):
                if is_stale(key) and time.monotonic() > seen_time + _UNPAIRED_TIMEOUT_SECONDS:
                    del self._unpaired[key, peer]

    def poll_messages(self) -> None:
        """Dispatches the headers that have arrived, and advances the transfers in flight."""
        if error := self._background_error:  # a message is lost, so a wait for it would never end
            self._background_error = None
            raise error
        self._poll_if_open()

    def poll_briefly(self, is_ready: Callable[[], bool]) -> None:
        """Polls at least once, and until `is_ready()` for as long as a sleep would cost."""
        deadline = time.monotonic() + _YIELD_SECONDS
        self.poll_messages()
        while not is_ready() and time.monotonic() < deadline:
            os.sched_yield()
            self.poll_messages()

    def sleep_between_polls(self, start_time: float) -> None:
        """Sleeps for a fraction of the time since `start_time` or since data last moved."""
        now, progress_time = time.monotonic(), self._last_progress_time
        is_transferring = self._in_flight and now - progress_time < _TRANSFER_STALL_SECONDS
        idle_seconds = now - (max(start_time, progress_time) if is_transferring else start_time)
        if idle_seconds < _YIELD_SECONDS:
            os.sched_yield()
        else:
            limit = _MAX_TRANSFER_SLEEP_SECONDS if is_transferring else _MAX_SLEEP_SECONDS
            time.sleep(min(idle_seconds / 8, limit))

    def _run_poll_loop(self) -> None:
        while self.is_open:
            now = time.monotonic()
            is_transferring = (
                self._in_flight and now - self._last_progress_time < _TRANSFER_STALL_SECONDS
            )
            if now - self._last_poll_time < _MAX_SLEEP_SECONDS:  # another thread is polling
                time.sleep(_IDLE_POLL_INTERVAL_SECONDS)
            else:
                try:
                    self._poll_if_open()
                except Exception as error:  # such as a `MemoryError` for a large body
                    self._background_error = error
                time.sleep(_MAX_SLEEP_SECONDS if is_transferring else _IDLE_POLL_INTERVAL_SECONDS)

    def _poll_if_open(self) -> None:
        with self._lock:
            if not self.is_open or self._mpi.Is_finalized():
                return
            start_time = time.monotonic()
            self._advance_transfers()
            self._last_poll_time = time.monotonic()
            if self._in_flight and self._last_poll_time - start_time > _BUSY_POLL_SECONDS:
                self._last_progress_time = self._last_poll_time

    def _advance_transfers(self) -> None:
        while packet := self._receive_packet():
            self._dispatch_packet(packet, self._status.source)
        if self._in_flight:
            self._in_flight = [m for m in self._in_flight if not self._test_requests(m)]

    def _receive_packet(self) -> bytearray | None:
        """Returns a header with its inline body, if one has arrived. `_status` has its source."""
        if not (probed := self._comm.Improbe(self._mpi.ANY_SOURCE, _HEADER_TAG, self._status)):
            return None
        packet = bytearray(self._status.count)
        self._received_header_count += 1
        probed.Recv(packet)
        return packet

    def _dispatch_packet(self, packet: bytearray, source: int) -> None:
        header_end = _LENGTH_BYTES + int.from_bytes(packet[:_LENGTH_BYTES])
        kind, key, metadata, transfer = unpickle_verified(packet[_LENGTH_BYTES:header_end], source)
        if transfer is None:
            body = np.frombuffer(packet[header_end:], np.uint8)
            message = Message(source, metadata, body, _HEADER_TAG, is_complete=True)
        else:
            length, tag = transfer
            body = np.empty(length, np.uint8)
            message = Message(source, metadata, body, tag, length > MAX_EAGER_BYTES)
            if not message.is_deferred:
                self._receive_body(message)
        if kind.endswith(EXCHANGE):
            self._pair_exchange(key, message, is_outgoing=False)
        # A late message may be for a job's own world that this rank has released.
        if (self.is_open or self.surround_close) and (handler := self.handlers.get(kind)):
            handler(key, message)

    def _pair_exchange(self, key: Hashable, message: Message, is_outgoing: bool) -> None:
        """Once both headers are known, starts the deferred bodies together, the send first.

        MPI sends a large body only after a handshake. If our reply to the peer's handshake queued
        behind our data, the two bodies would be transferred in sequence and take twice as long.
        """
        if not (first := self._unpaired.pop((key, message.peer), None)):
            self._unpaired[key, message.peer] = message, time.monotonic()
            return
        outgoing, incoming = (message, first[0]) if is_outgoing else (first[0], message)
        if outgoing.is_deferred:
            self._send_body(outgoing)
        if incoming.is_deferred:
            self._receive_body(incoming)

    def _send_header(self, message: Message, packet: bytes) -> None:
        try:
            self._start_requests(
                message, self._comm.Isend, [packet], dest=message.peer, tag=_HEADER_TAG
            )
        finally:
            self._sent_header_counts[message.peer] += len(message.requests)

    def _send_body(self, message: Message) -> None:
        chunks = _split_into_chunks(message.body)
        self._start_requests(message, self._comm.Isend, chunks, dest=message.peer, tag=message.tag)
        message.is_deferred = False

    def _receive_body(self, message: Message) -> None:
        chunks, source = _split_into_chunks(message.body), message.peer
        self._start_requests(message, self._comm.Irecv, chunks, source=source, tag=message.tag)
        message.is_deferred = False

    def _start_requests(
        self, message: Message, mpi_call: Any, parts: Iterable[Any], **address: int
    ) -> None:
        if message.peer in self.unreachable_ranks:
            return
        if message not in self._in_flight:
            self._in_flight.append(message)
        self._last_progress_time = time.monotonic()
        try:  # in one C call, so that no interrupt can separate a request from its memory
            message.requests.extend(map(functools.partial(mpi_call, **address), parts))
        except self._mpi.Exception:
            self.unreachable_ranks.add(message.peer)

    def _test_requests(self, message: Message) -> bool:
        """Returns whether MPI has finished with the message's memory."""
        if message.peer not in self.unreachable_ranks:
            try:
                is_done: bool = self._mpi.Request.Testall(message.requests)
                message.is_complete = is_done and not message.is_deferred
                return is_done
            except self._mpi.Exception:
                self.unreachable_ranks.add(message.peer)
        return False


def _encode_header(
    kind: str, key: Hashable, metadata: Any, transfer: tuple[int, int] | None
) -> bytes:
    """`transfer` is the length and tag of a separate body, or None if the body follows inline."""
    header = pickle_signed((kind, key, metadata, transfer))
    return len(header).to_bytes(_LENGTH_BYTES) + header


def _split_into_chunks(body: Array) -> list[Array]:
    return [body[offset : offset + _CHUNK_BYTES] for offset in range(0, len(body), _CHUNK_BYTES)]
