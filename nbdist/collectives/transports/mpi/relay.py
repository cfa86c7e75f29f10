"""Routes one call of a multi-host group through the host leaders, and detects its failures.

A host leader is the group's first member on a host. A call has three phases:

1. collect: a shared-memory collective brings the local ranks' data to their leader.
2. exchange: each leader exchanges one message with each other leader.
3. distribute: a shared-memory collective brings the result to the local ranks.
"""

import threading
import time
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import xxhash

from nbdist.core import Channel, Fault, FaultKind, RankState, check_thread_allowed
from nbdist.errors import NbdistError

from ..base import Array, GroupLayout
from .authentication import compute_body_digest, verify_body
from .network import EMPTY_BODY, EXCHANGE, MAX_INLINE_BYTES, Message
from .remote_ranks import (
    ABORT,
    QUERY_INTERVAL_SECONDS,
    AbortCause,
    GroupProgress,
    RemoteRankTracker,
    RemoteStatus,
)

_FIRST_QUERY_DELAY_SECONDS = 0.01
_MAX_STATUS_AGE_SECONDS = 3 * QUERY_INTERVAL_SECONDS
_ABORT_INDEX = -1  # replaces the exchange's index in the key of an abort message

_NO_PROGRESS = GroupProgress()
_is_complete = attrgetter("is_complete")


class CallSignature(NamedTuple):
    """A collective's name and size, for the trace, and everything that ranks must agree on."""

    name: str
    nbytes: int
    label: str
    may_hold_pickle: bool = False
    """Whether an array has the dtype uint8. Hashing all others would slow down training."""


class _RemoteFault(Fault):
    """A fault that lists world ranks, whereas the core's lists indices into `local_ranks`."""


class Relay:
    """Runs the phases of a group's calls. `channel` connects the group's ranks on this host."""

    def __init__(self, layout: GroupLayout, tracker: RemoteRankTracker, channel: Channel) -> None:
        self._name, self._rank, self._ranks, self._ranks_by_host, self._local_ranks = layout
        self._host_index = self._ranks_by_host.index(self._local_ranks)
        self._host_count = len(self._ranks_by_host)
        self._is_leader = self._rank == self._local_ranks[0]
        self._remote_leaders = [
            ranks[0] for ranks in self._ranks_by_host if ranks != self._local_ranks
        ]
        self._channel, self._tracker = channel, tracker
        self._network, self._state_table = tracker.network, tracker.state_table
        self._call_lock = threading.Lock()
        self._job_id = self._call_number = self._exchange_count = 0
        self._deadline: float | None = None
        self._fingerprint = b""
        self._may_hold_pickle = False
        self._waiting_thread: threading.Thread | None = None
        """The thread that waits for the other leaders' messages, if any."""
        self._absence_times: dict[int, float] = {}
        """During that wait, the last time at which each rank was known not to be in the call."""

    @property
    def call_count(self) -> int:
        return self._get_progress().call_count

    @property
    def blocked_step(self) -> int:
        """Negative during an exchange, to differ from the steps of the local channel."""
        if self._waiting_thread is None:
            return self._channel.blocked_step
        return -self._call_number if self._deadline is None else 0

    @property
    def blocked_thread_id(self) -> int:
        if (thread := self._waiting_thread) is None:
            return self._channel.blocked_thread_id
        return (thread.native_id or 0) if self._deadline is None else 0

    @property
    def peers_are_waiting(self) -> bool:
        self._network.poll_messages()
        key = self._state_table.job_id, self._name, self.call_count + 1, 0
        return all((*key, leader) in self._tracker.inbox for leader in self._remote_leaders)

    def get_absent_ranks(self, step: int, /) -> list[int]:
        """Ignores old statuses, which would make a slow network look like a deadlock."""
        if step > 0:
            absent = [self._local_ranks[index] for index in self._channel.get_absent_ranks(step)]
        else:
            cutoff = time.monotonic() - _MAX_STATUS_AGE_SECONDS
            absent = [rank for rank, seen in self._absence_times.copy().items() if seen > cutoff]
        return self._get_indices(absent)

    def run_call[T](
        self,
        signature: CallSignature,
        collect: Callable[[], Any],
        exchange: Callable[[Any], Any],
        distribute: Callable[[Any], T],
        timeout: float | None = None,
    ) -> T:
        """Passes each phase the result of the previous one. Only leaders run `exchange`."""
        check_thread_allowed()
        if not self._call_lock.acquire(blocking=False):
            raise Fault(FaultKind.BUSY, [])
        try:
            start_time, wait_before = time.monotonic(), self._state_table.wait_seconds
            self._begin_call(signature, timeout)
            result = self._run_phases(collect, exchange, distribute)
            wait_seconds = self._state_table.wait_seconds - wait_before
            times = start_time, time.monotonic() - start_time, wait_seconds
            self._tracker.spans.append(
                (*times, *signature[:2], self._channel.channel_id, len(self._ranks))
            )
            return result
        except Fault as fault:
            kind, suspects = fault.args
            if kind in (FaultKind.MISMATCH, FaultKind.FORKED):
                raise
            self.abort_call("local" if kind in (FaultKind.TIMEOUT, FaultKind.CLOSED) else "peer")
            if not suspects:
                raise
            if not isinstance(fault, _RemoteFault):
                suspects = [self._local_ranks[index] for index in suspects]
            raise self._attribute_fault(kind, suspects) from None
        except BaseException:
            self.abort_call("local")
            raise
        finally:
            self._call_lock.release()

    def get_remaining_seconds(self) -> float | None:
        return self._deadline and max(0, self._deadline - time.monotonic())

    def exchange_bodies(self, bodies: Sequence[Array]) -> list[Array]:
        """Sends `bodies[i]` to host `i`, and returns each host's body for this one."""
        key = self._job_id, self._name, self._call_number, self._exchange_count
        self._exchange_count += 1
        start_time = time.monotonic()
        is_small = max(map(len, bodies)) <= MAX_INLINE_BYTES and not self._may_hold_pickle
        if not is_small or not self._fingerprint or self._tracker.inbox:
            results = self._wait_for_bodies(key, self._send_bodies(key, bodies), start_time)
        elif not (results := self._exchange_inline(key, bodies, start_time)):
            results = self._wait_for_bodies(key, [], start_time)
        results.insert(self._host_index, bodies[self._host_index])
        return results

    def check_peers(self) -> None:
        """Raises `Fault` if a peer has died or aborted a call."""
        self._network.poll_messages()
        failed = [
            rank
            for rank, status in self._poll_peer_statuses().items()
            if status.state == RankState.DEAD or status.progress.abort_cause
        ]
        if failed:
            raise self._attribute_fault(FaultKind.PARTIAL_TRANSFER, failed)

    def abort_call(self, cause: AbortCause) -> None:
        """Releases the peers, and closes the group for the rest of the job."""
        if (progress := self._get_progress()).abort_cause:
            return
        progress = progress._replace(abort_cause=cause)
        self._tracker.local_progress[self._state_table.job_id, self._name] = progress
        self._channel.abort()
        for leader in self._remote_leaders if self._is_leader else ():
            key = self._job_id, self._name, self._call_number, _ABORT_INDEX
            self._tracker.send_message(leader, ABORT, key, None)

    def _exchange_inline(
        self, key: tuple[Any, ...], bodies: Sequence[Array], start_time: float
    ) -> list[Array]:
        """Sends small `bodies`. Returns the other hosts', or [] if they go to the inbox instead."""
        outgoing = [*bodies[: self._host_index], *bodies[self._host_index + 1 :]]
        metadata = self._fingerprint, b""
        if received := self._tracker.exchange_inline(self._remote_leaders, key, metadata, outgoing):
            if self._tracker.inbox:
                self._check_remote_aborts()
            self._state_table.add_wait_time(time.monotonic() - start_time)
        return received or []

    def _send_bodies(self, key: tuple[Any, ...], bodies: Sequence[Array]) -> list[Message]:
        sent: list[Message] = []
        digest = b""
        for ranks, body in zip(self._ranks_by_host, bodies, strict=True):
            if ranks[0] != self._rank:
                if self._may_hold_pickle and not (sent and sent[-1].body is body):
                    digest = compute_body_digest(body)
                metadata = self._fingerprint, digest
                sent.append(self._tracker.send_message(ranks[0], EXCHANGE, key, metadata, body))
        return sent

    def _wait_for_bodies(
        self, key: tuple[Any, ...], sent: list[Message], start_time: float
    ) -> list[Array]:
        """Returns the other hosts' verified bodies, once those and `sent` have been transferred."""
        network, inbox, leaders = self._network, self._tracker.inbox, self._remote_leaders
        keys, accounted_time = [(*key, leader) for leader in leaders], start_time
        try:
            self._waiting_thread = threading.current_thread()
            network.poll_briefly(lambda: keys[-1] in inbox)
            while True:
                arrived = list(map(inbox.get, keys))
                self._check_remote_aborts()
                now = time.monotonic()
                self._state_table.add_wait_time(now - accounted_time)
                accounted_time = now
                if None not in arrived and all(map(_is_complete, (*arrived, *sent))):
                    break
                self._check_peer_liveness(dict(zip(leaders, arrived, strict=True)), start_time)
                network.sleep_between_polls(start_time)
                network.poll_messages()
        finally:
            self._waiting_thread, self._absence_times = None, {}
        received = list(map(inbox.pop, keys))
        if not self._fingerprint or any(m.metadata[0] != self._fingerprint for m in received):
            raise Fault(FaultKind.MISMATCH, [])
        for message in received if self._may_hold_pickle else ():
            verify_body(message.body, message.metadata[1], message.peer)
        return [message.body for message in received]

    def _begin_call(self, signature: CallSignature, timeout: float | None) -> None:
        self._job_id, progress = self._state_table.job_id, self._get_progress()
        if progress.abort_cause or not self._is_job_running():
            raise Fault(FaultKind.CLOSED, [])
        self._call_number, self._exchange_count = progress.call_count + 1, 0
        self._tracker.local_progress[self._job_id, self._name] = GroupProgress(self._call_number)
        self._deadline = None if timeout is None else time.monotonic() + timeout
        if self._is_leader:
            self._fingerprint = xxhash.xxh3_64_digest(signature.label.encode())
            self._may_hold_pickle = signature.may_hold_pickle

    def _run_phases[T](
        self,
        collect: Callable[[], Any],
        exchange: Callable[[Any], Any],
        distribute: Callable[[Any], T],
    ) -> T:
        try:
            data = collect()
        except Fault as fault:
            if fault.args[0] == FaultKind.MISMATCH and self._is_leader:
                self._fingerprint = b""  # matches nothing, so all hosts report the mismatch
                self.exchange_bodies([EMPTY_BODY] * self._host_count)
            raise
        if self._is_leader:
            try:
                data = exchange(data)
            except Fault as fault:
                if fault.args[0] == FaultKind.MISMATCH:
                    # Mismatches the local ranks' `distribute`, so that they raise too.
                    self._channel.barrier("mismatch on another host", None)
                raise
        return distribute(data)

    def _check_remote_aborts(self) -> None:
        """Applies even if all bodies arrived, or a late rank would pass a timed-out barrier."""
        key = self._job_id, self._name, self._call_number, _ABORT_INDEX
        inbox = self._tracker.inbox
        if aborted := [leader for leader in self._remote_leaders if (*key, leader) in inbox]:
            raise _RemoteFault(FaultKind.PEER_EXITED, aborted)

    def _check_peer_liveness(self, arrived: dict[int, Message | None], start_time: float) -> None:
        """Raises `Fault` if the exchange cannot complete. `arrived` is keyed by leader."""
        if not self._is_job_running():
            raise Fault(FaultKind.CLOSED, [])
        if not self._network.is_open:
            raise NbdistError("a call between hosts needs MPI; make it before MPI.Finalize()")
        missing = [leader for leader, message in arrived.items() if not message]
        if missing and self.get_remaining_seconds() == 0:
            raise _RemoteFault(FaultKind.TIMEOUT, missing)
        if time.monotonic() < start_time + _FIRST_QUERY_DELAY_SECONDS:
            return
        members = [rank for ranks in self._ranks_by_host if ranks[0] in missing for rank in ranks]
        statuses = {rank: self._poll_status(rank) for rank in members}
        self._absence_times = {r: s.query_time for r, s in statuses.items() if self._is_absent(s)}
        failed = [r for r, s in statuses.items() if s.progress.abort_cause or self._has_exited(s)]
        if failed := failed or [r for r in arrived if self._tracker.is_unreachable(r)]:
            raise _RemoteFault(FaultKind.PEER_EXITED, failed)

    def _attribute_fault(self, kind: FaultKind, suspects: list[int]) -> Fault:
        """Finds the root cause: a leader may only be relaying a failure, or waiting for a rank."""
        if kind == FaultKind.TIMEOUT or not set(suspects) <= set(self._local_ranks[1:]):
            statuses = self._fetch_peer_statuses()
            if kind == FaultKind.TIMEOUT:
                causes = [r for r, s in statuses.items() if self._is_absent(s)]
            else:
                statuses = {r: s for r, s in statuses.items() if s.progress.abort_cause != "peer"}
                causes = [r for r, s in statuses.items() if self._has_exited(s)]
                causes = causes or [r for r, s in statuses.items() if s.progress.abort_cause]
            suspects = causes or suspects
        return Fault(kind, self._get_indices(suspects))

    def _fetch_peer_statuses(self) -> dict[int, RemoteStatus]:
        """Queries all peers, and waits up to `_MAX_STATUS_AGE_SECONDS` for their replies."""
        start_time = time.monotonic()
        while True:
            statuses = self._poll_peer_statuses(since=start_time)
            all_replied = all(status.query_time >= start_time for status in statuses.values())
            if all_replied or time.monotonic() > start_time + _MAX_STATUS_AGE_SECONDS:
                return statuses
            self._network.sleep_between_polls(start_time)
            self._network.poll_messages()

    def _poll_peer_statuses(self, since: float = 0) -> dict[int, RemoteStatus]:
        return {rank: self._poll_status(rank, since) for rank in self._ranks if rank != self._rank}

    def _poll_status(self, rank: int, since: float = 0) -> RemoteStatus:
        if rank in self._local_ranks and self._state_table.get_state(rank) == RankState.DEAD:
            self._tracker.mark_unreachable(rank)
        return self._tracker.poll_status(rank, self._name, since)

    def _is_absent(self, status: RemoteStatus) -> bool:
        return status.progress.call_count < self._call_number

    def _has_exited(self, status: RemoteStatus) -> bool:
        """Whether a rank has died, or left the job or the group without beginning this call."""
        has_left = status.state != RankState.RUNNING or bool(status.progress.abort_cause)
        return status.state == RankState.DEAD or (has_left and self._is_absent(status))

    def _is_job_running(self) -> bool:
        table = self._state_table
        return table.job_id == self._job_id and table.get_state(self._rank) == RankState.RUNNING

    def _get_progress(self) -> GroupProgress:
        key = self._state_table.job_id, self._name
        return self._tracker.local_progress.get(key, _NO_PROGRESS)

    def _get_indices(self, ranks: list[int]) -> list[int]:
        return sorted(map(self._ranks.index, ranks))
