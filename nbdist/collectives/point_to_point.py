"""Tagged messages between two ranks, whose sends and receives may be posted in any order.

The `Mailbox` carries all of them. torch.distributed's calls use it asynchronously, on one executor
per direction. `send` and `recv` use it on the caller's thread.
"""

import functools
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from nbdist.core import FaultKind, RankState
from nbdist.errors import MismatchError, NbdistError
from nbdist.serialization import pickling
from nbdist.system import accelerator

from . import diagnosis
from .blocked_threads import call_with_lock
from .executor import Handle, track_handle
from .group import Group, create_subgroup, get_pair_group, unpickle_on_rank
from .host import Host, cache_on_host
from .messages import Header, Tag, get_direction_group, read_arrays, read_header, write_message
from .operands import (
    DTYPES_BY_CODE,
    Operand,
    copy_to_host,
    describe_operand,
    get_value_kind,
    map_leaves,
    wrap_array,
)
from .transports.base import Array
from .world import get_world

_BLOCKING_TAG = -1, 0  # process groups' numbers are not negative
_GPU_TENSOR = "gpu tensor"
_MAX_POLL_INTERVAL_SECONDS = 0.002


def send(x: Any, to: int) -> None:
    """Sends `x` to one rank, and waits until that rank has called `recv`.

    Args:
        x: An array, a tensor, a number, or any nesting of lists, tuples and dicts of those.
        to: The receiver's world rank.

    Example:
        if nbdist.rank() == 0:
            nbdist.send({"weights": weights, "step": 10}, to=1)
    """

    def serialize_operand() -> tuple[list[Array], bytes]:
        arrays = list(map(copy_to_host, Operand(x, inplace=False).arrays))
        return arrays, pickling.dumps(map_leaves(x, _get_leaf_kind))

    pair = _get_peer_group(to)
    arrays, structure = pair.validate_arguments(serialize_operand)
    _wait_for_matching_call(pair, pair.host.rank, f"send(to={to})")
    get_mailbox(pair.host).send_blocking(arrays, int(to), _BLOCKING_TAG, structure)


def recv(source: int) -> Any:
    """Waits for one rank's `send`.

    Args:
        source: The sender's world rank.

    Returns:
        A copy of the sender's `x`. GPU tensors are put on this rank's GPU.

    Example:
        if nbdist.rank() == 1:
            state = nbdist.recv(source=0)
    """

    def restore_leaf(kind: Any) -> Any:
        if kind == _GPU_TENSOR:
            return wrap_array(next(remaining), "tensor").to(accelerator.get_current_device())
        return wrap_array(next(remaining), kind)

    pair = _get_peer_group(source)
    _wait_for_matching_call(pair, int(source), f"recv(source={source})")
    arrays, structure = get_mailbox(pair.host).receive_blocking(int(source), _BLOCKING_TAG)
    remaining = iter(arrays)
    return map_leaves(unpickle_on_rank(structure), restore_leaf)


def _get_leaf_kind(leaf: Any) -> str:
    kind = get_value_kind(type(leaf))
    return _GPU_TENSOR if kind == "tensor" and accelerator.is_on_device(leaf) else kind


def _get_peer_group(peer: int) -> Group:
    world = get_world()
    if world.validate_rank(peer) == world.host.rank:
        raise ValueError(f"rank {peer} cannot send to or receive from itself")
    return get_pair_group(world.host, int(peer))


def _wait_for_matching_call(pair: Group, source: int, description: str) -> None:
    """Makes `send` wait for `recv`, and makes two sends or two receives a mismatch, not a hang."""
    pair.run_collective(
        lambda transport: transport.barrier(f"send from {source}", None), lambda: description
    )


class _PostedReceive(Handle):
    """A receive for `tag` from any of `sources`. Its result is a message's arrays and metadata."""

    def __init__(self, sources: Sequence[int], tag: Tag) -> None:
        super().__init__()
        self.sources = sources
        self.tag = tag
        self.source: int | None = None
        """The sender, once a message has been matched."""

    def matches_header(self, header: Header) -> bool:
        return header.source in self.sources and header.tag == self.tag

    def get_destination(self, header: Header) -> list[Array]:
        """Returns the arrays into which the matched message is read."""
        return header.allocate_arrays()

    def deliver_message(self, header: Header, arrays: list[Array]) -> None:
        self._result = arrays, header.metadata
        self.set_finished()


class ReceiveHandle(_PostedReceive):
    """A receive into `buffer`. `on_received` is called once that is filled, before it is done."""

    def __init__(
        self, buffer: Array, sources: Sequence[int], tag: Tag, on_received: Callable[[], object]
    ) -> None:
        super().__init__(sources, tag)
        self._buffer = buffer
        self._on_received = on_received
        self._is_read_directly = False

    def get_destination(self, header: Header) -> list[Array]:
        self._is_read_directly = self._buffer.flags.c_contiguous and not self._find_mismatch(header)
        if self._is_read_directly:
            return [self._buffer.reshape(header.specs[0][1])]
        return header.allocate_arrays()

    def deliver_message(self, header: Header, arrays: list[Array]) -> None:
        try:
            if not self._is_read_directly:
                if mismatch := self._find_mismatch(header):
                    raise mismatch
                self._buffer[...] = arrays[0].reshape(self._buffer.shape)
            self._on_received()
        except Exception as error:
            self.set_finished(error)
        else:
            self.set_finished()

    def _find_mismatch(self, header: Header) -> MismatchError | None:
        [(code, shape)], buffer = header.specs, self._buffer
        dtype, element_count = DTYPES_BY_CODE[code], math.prod(shape)
        if dtype == buffer.dtype and element_count == buffer.size:
            return None
        return MismatchError(
            f"rank {header.source} sent {element_count * dtype.itemsize:,} bytes"
            f"{' of another dtype' * (dtype != buffer.dtype)}, but the receiver is "
            f"{describe_operand(buffer)}, of {buffer.nbytes:,} bytes"
        )


class Mailbox:
    """Matches this rank's posted receives with incoming messages, by source and tag.

    The thread that reads a message delivers it, even if it belongs to another thread's receive. A
    message goes directly into its receive's buffer if that is posted, and is queued otherwise.
    """

    def __init__(self, host: Host) -> None:
        self._host = host
        self._job_id = host.state_table.job_id
        self._posted_receives: list[_PostedReceive] = []
        self._unmatched_messages: list[tuple[Header, list[Array]]] = []
        self._matching_lock = threading.Lock()
        # Reentrant, because a receive's callback runs under the lock and may call `recv`.
        self._read_locks: defaultdict[int, threading.RLock] = defaultdict(threading.RLock)
        self._write_locks: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)

    @functools.cached_property
    def _any_source_group(self) -> Group:
        """Provides the executor for receives from more than one source."""
        return create_subgroup(self._host, [self._host.rank])

    def send(self, data: Array, to: int, tag: Tag) -> Handle:
        """Starts a send, which ends when the peer reads it. Do not modify `data` until then."""
        group = get_direction_group(self._host, self._host.rank, to)
        return group.submit_call(partial(self.send_blocking, [data], to, tag), None, "send", data)

    def send_blocking(self, arrays: list[Array], to: int, tag: Tag, metadata: bytes = b"") -> None:
        write = partial(write_message, self._host, to, tag, arrays, metadata)
        call_with_lock(self._write_locks[to], write)

    def receive(self, handle: ReceiveHandle) -> None:
        """Posts `handle`, and completes it asynchronously."""
        if self._post_receive(handle):
            if len(handle.sources) == 1:
                group = get_direction_group(self._host, handle.sources[0], self._host.rank)
            else:
                group = self._any_source_group
            group.submit_call(partial(self._run_receive, handle), None, "recv")
        track_handle(handle)

    def receive_blocking(self, source: int, tag: Tag) -> tuple[list[Array], bytes]:
        """Returns a message's arrays and metadata. Its sender must be about to send it."""
        handle = _PostedReceive([source], tag)
        try:
            self._post_receive(handle)
            while not handle.done():
                # Never wait for the lock: its holder may deliver this message and keep reading.
                if not self._try_read_message(source, lambda: handle.source is None):
                    handle.done(timeout=_MAX_POLL_INTERVAL_SECONDS)
        except BaseException:
            self._cancel_receive(handle)
            raise
        result: tuple[list[Array], bytes] = handle.wait()
        return result

    def _post_receive(self, handle: _PostedReceive) -> bool:
        """Returns False if a queued message has completed `handle` at once."""
        with self._matching_lock:
            if self._job_id != self._host.state_table.job_id:
                self._job_id = self._host.state_table.job_id
                self._posted_receives, self._unmatched_messages = [], []
                self._read_locks.clear()  # an interrupt may have left one locked
            queued = enumerate(self._unmatched_messages)
            index = next((i for i, (header, _) in queued if handle.matches_header(header)), None)
            if index is None:
                self._posted_receives.append(handle)
                return True
            header, arrays = self._unmatched_messages.pop(index)
        handle.source = header.source
        handle.deliver_message(header, arrays)
        return False

    def _cancel_receive(self, handle: _PostedReceive) -> bool:
        """Returns False if `handle` has already been matched."""
        with self._matching_lock:
            if is_posted := handle in self._posted_receives:
                self._posted_receives.remove(handle)
            return is_posted

    def _run_receive(self, handle: ReceiveHandle) -> None:
        def read_unless_matched() -> None:
            if handle.source is None:
                self._read_message(handle.sources[0])

        try:
            if len(handle.sources) > 1:
                self._poll_sources(handle)
            while handle.source is None:
                call_with_lock(self._read_locks[handle.sources[0]], read_unless_matched)
        except Exception as error:
            if self._cancel_receive(handle):
                handle.set_finished(error)

    def _poll_sources(self, handle: ReceiveHandle) -> None:
        host, interval_seconds = self._host, 1e-5
        while handle.source is None:
            # Read the states first, so that a message sent just before an exit is not missed.
            states = {source: host.get_rank_state(source) for source in handle.sources}
            for source in handle.sources:
                self._try_read_message(source, partial(self._is_sender_waiting, source))
            local_state = host.state_table.get_state(host.rank)
            is_running = local_state == RankState.RUNNING
            if handle.source is None and not (is_running and RankState.RUNNING in states.values()):
                kind = FaultKind.PEER_EXITED if is_running else FaultKind.CLOSED
                record = diagnosis.CallRecord("recv from any rank", diagnosis.get_call_site())
                raise diagnosis.create_fault_error(kind, record, states, local_state)
            interval_seconds = min(2 * interval_seconds, _MAX_POLL_INTERVAL_SECONDS)
            time.sleep(interval_seconds)

    def _is_sender_waiting(self, source: int) -> bool:
        transport = get_direction_group(self._host, source, self._host.rank).member_transport
        return transport is not None and transport.peers_are_waiting

    def _try_read_message(self, source: int, should_read: Callable[[], bool]) -> bool:
        """Reads a message if the read lock is free and `should_read()`. Returns True if so."""
        lock = self._read_locks[source]
        if not lock.acquire(blocking=False):
            return False
        try:
            if is_read := should_read():
                self._read_message(source)
            return is_read
        finally:
            lock.release()

    def _read_message(self, source: int) -> None:
        """Reads the next message from `source`, whose read lock the caller holds."""
        group, handle = get_direction_group(self._host, source, self._host.rank), None
        try:
            header = read_header(group, source)
            with self._matching_lock:
                handle = self._match_receive(header)
            arrays = handle.get_destination(header) if handle else header.allocate_arrays()
            read_arrays(group, source, arrays)
            if not handle:  # it may have been posted during the transfer
                with self._matching_lock:
                    if not (handle := self._match_receive(header)):
                        self._unmatched_messages.append((header, arrays))
                        return
            handle.deliver_message(header, arrays)
        except BaseException as error:
            if handle and not handle.done():  # no other thread will finish a matched receive
                interrupted = NbdistError(f"recv(source={source}) was interrupted")
                handle.set_finished(error if isinstance(error, Exception) else interrupted)
            raise

    def _match_receive(self, header: Header) -> _PostedReceive | None:
        for handle in self._posted_receives:
            if handle.matches_header(header):
                self._posted_receives.remove(handle)
                handle.source = header.source
                return handle
        return None


@cache_on_host
def get_mailbox(host: Host) -> Mailbox:
    return Mailbox(host)
