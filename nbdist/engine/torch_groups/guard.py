"""Aborts one Gloo or NCCL group when a call cannot complete, and reconnects it in a later job.

Each rank counts its calls, and publishes the counts in a store when its job ends. A rank that has
made a call which a finished peer has not can therefore never complete it. An abort fails all
pending calls, and is recorded in the store. Each rank reads that record at its first call of a job,
and then reconnects the same group object, so that a model which holds it stays usable.
"""

import json
import secrets
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

lazy import torch.distributed as dist

from nbdist.collectives import barrier, diagnosis, stop_points
from nbdist.collectives.group import Group
from nbdist.compat import torch_groups
from nbdist.core import FaultKind, RankState
from nbdist.errors import NbdistError
from nbdist.protocol.ranks import TorchWait
from nbdist.system import accelerator
from nbdist.system.blocking_calls import start_call, wait_for_call
from nbdist.system.connections import Connection, list_connections, shut_down_connections
from nbdist.system.interrupts import InterruptGuard

_COLLECTIVE, _SEND, _RECEIVE = "collective", "SEND", "RECV"
_ANY_SOURCE_RECEIVE = f"{_RECEIVE} -1"
_REDUCE_SCATTER = "REDUCE_SCATTER"
_UNPOLLABLE_CALLS = _SEND, _RECEIVE, _REDUCE_SCATTER
"""On Gloo, their `Work.is_completed()` never becomes true by itself."""
_ABORTED_KEY, _DESTROYED_KEY = "aborted", "destroyed"
_POLL_INTERVAL_SECONDS = 0.001
_UPDATE_POLL_INTERVAL_SECONDS = _POLL_INTERVAL_SECONDS / 20  # each training step waits for it
_RECONNECTION_NAME = "the reconnection of an aborted process group, which needs all of its ranks,"

_guards: weakref.WeakSet[GroupGuard] = weakref.WeakSet()
_last_call: tuple[weakref.ref[GroupGuard], str, int] | None = None
"""The guard, name and peer index of the main thread's latest call."""


class GroupGuard:
    """Observes the calls of `process_group`, whose hooks keep this object alive.

    Args:
        process_group: torch's group.
        ranks: The world rank of each of its ranks.
        members: nbdist's group of those ranks.
        store: Shared by the guards of this group on all ranks.
        connections: The TCP connections that Gloo has opened for the group.
        on_first_call: Called with this guard at the group's first call in each job.
    """

    def __init__(
        self,
        process_group: Any,
        ranks: Sequence[int],
        members: Group,
        store: Any,
        connections: set[Connection],
        on_first_call: Callable[[GroupGuard], None],
    ) -> None:
        self._get_process_group = weakref.ref(process_group)
        self._ranks = list(ranks)
        self._members = members
        self._host = members.host
        self._index = self._ranks.index(self._host.rank)
        self._store = store
        self._connections = connections
        self._on_first_call = on_first_call
        self._lock = threading.RLock()
        self._job_id = 0
        """The last job in which the connections were verified."""
        self._generation = 0
        """Identifies the current connections. The store's keys and the counts belong to it."""
        self._call_counts = Counter[str]()
        self._works: list[tuple[Any, bool]] = []
        """The last collective and any incomplete earlier ones, each with its `async_op`."""
        self._is_aborted = False
        self._aborts: list[Future[None]] = []
        self.has_device_library = any(b.name() != "gloo" for b in self._list_backends())
        self._device_reduce_scatter_ids: set[int] = set()
        """The `op_id`s of those between their hooks, since a post-hook is given no tensors."""
        self._is_device_connected = False
        """Whether all ranks have begun a collective on that library, in this generation."""
        self._absent_states: dict[int, RankState] = {}
        """The states of the peers that caused the abort."""
        self._name = process_group.group_name
        _guards.add(self)
        torch_groups.register_call_hooks(process_group, self._begin_call, self._record_work)

    def abort_if_peer_is_absent(self) -> None:
        """Aborts if a peer has failed, or has finished without matching this rank's calls."""
        if self._is_aborted:
            return
        states = self._get_ended_peer_states()
        absent: dict[int, RankState] = {
            rank: state for rank, state in states.items() if state != RankState.FINISHED
        }
        if absent := absent or {rank: states[rank] for rank in self._list_unmatched_ranks(states)}:
            self._absent_states = absent
            self.abort_group()

    def abort_group(self) -> None:
        """Fails the pending calls, here and on the peers. Any thread may call it."""
        with self._lock:
            if self._is_aborted:
                return
            self._is_aborted = True
            self._write_value(f"{self._generation}/{_ABORTED_KEY}", True)
            shut_down_connections(self._connections)  # Gloo's `abort` releases nobody
            # A device's library may block in `abort` until the peers call it, in a later job.
            self._aborts = [start_call(backend.abort) for backend in self._list_backends()]

    def raise_if_aborted(self) -> None:
        if self._is_aborted:
            raise self.create_peer_error(diagnosis.get_call_site()) or NbdistError(
                "this process group was aborted earlier in the cell. It works again in the next"
            )

    def wait_for_collectives(self) -> None:
        """Waits for asynchronous calls, which could otherwise match those of a later job."""
        for work, is_async in self._works:
            self._wait_for_work(work, _POLL_INTERVAL_SECONDS)
            try:
                work.wait()
            except RuntimeError:
                self.abort_group()
                if is_async:  # otherwise the cell has caught this error
                    raise

    def wait_before_update(self) -> None:
        """A device's wait only orders its stream, which after an abort runs on wrong gradients."""
        if self._is_device_connected:
            for work, _ in self._works:
                self._wait_for_work(work, _UPDATE_POLL_INTERVAL_SECONDS)
            self.abort_if_peer_is_absent()  # failed work counts as completed
            self.raise_if_aborted()

    def publish_call_counts(self) -> None:
        """Must precede the state FINISHED, after which the peers read the counts."""
        self._works = []
        self._write_value(f"{self._generation}/{self._host.rank}", self._call_counts)

    def is_default_group(self) -> bool:
        return dist.is_initialized() and dist.group.WORLD is self._get_process_group()

    def publish_destruction(self) -> None:
        self._write_value(_DESTROYED_KEY, True)

    def is_destroyed_on_peer(self) -> bool:
        return not self._has_dead_peer() and bool(self._read_value(_DESTROYED_KEY))

    def create_peer_error(self, call_site: str) -> NbdistError | None:
        """Returns None if no peer is known to have left the job."""
        if not (states := self._absent_states or self._get_ended_peer_states()):
            return None
        return create_peer_exit_error("the torch.distributed call", call_site, states)

    def _wait_for_work(self, work: Any, poll_interval_seconds: float) -> None:
        while not (work.is_completed() or self._is_aborted):
            time.sleep(poll_interval_seconds)

    def _get_group_id(self) -> str:
        return f"{self._name}/{self._generation}"

    def _describe_wait(self, name: str, peer_index: int) -> TorchWait | None:
        ranks, own_key, names = self._ranks, _COLLECTIVE, [_COLLECTIVE]
        if name in (_SEND, _RECEIVE):
            ranks, own_key = [self._ranks[peer_index]], f"{name} {peer_index}"
            receives = [f"{_RECEIVE} {self._index}", _ANY_SOURCE_RECEIVE]
            names = receives if name == _SEND else [f"{_SEND} {self._index}"]
        if own_key == _ANY_SOURCE_RECEIVE or self._is_aborted or not self._host.is_current:
            return None
        count = self._call_counts[own_key]
        return TorchWait(self._get_group_id(), tuple(ranks), tuple(names), count)

    def _begin_call(self, call: Any) -> None:
        global _last_call
        if not self._host.is_current:
            raise NbdistError(
                "this process group belongs to the notebook, and a trial or task cannot use it. "
                "Create the group, and the model that uses it, within the trial or task"
            )
        if self._job_id != self._host.state_table.job_id:
            self._begin_job()
        self.raise_if_aborted()
        name = call.name.name
        if threading.current_thread() is threading.main_thread():
            _last_call = weakref.ref(self), name, call.root
        if name in (_SEND, _RECEIVE):
            self._call_counts[f"{name} {call.root}"] += 1
            return
        # Peers inside Gloo cannot see a stop point, so only the call that all have agreed on
        # qualifies, as in a subgroup. The barrier then becomes the stop point.
        policy = stop_points.policy
        if policy.requested_job_id == self._job_id and policy.should_stop(
            group_size=0, is_pair=False, is_asynchronous=False
        ):
            barrier(group=self._members)
        if self.has_device_library and _is_device_call(call):
            if not self._is_device_connected:
                # A library may connect in its first call, where no abort ends the wait for a peer.
                barrier(group=self._members)
                self._is_device_connected = True
            if name.startswith(_REDUCE_SCATTER):
                self._device_reduce_scatter_ids.add(call.op_id)
        policy.external_call_count += 1
        self._call_counts[_COLLECTIVE] += 1

    def _record_work(self, call: Any) -> None:
        if call.name.name.startswith(_UNPOLLABLE_CALLS):
            if call.op_id not in self._device_reduce_scatter_ids:
                return
            self._device_reduce_scatter_ids.remove(call.op_id)
        if (work := call.work) is not None:
            pending = [entry for entry in self._works if not entry[0].is_completed()]
            self._works = [*pending, (work, call.async_op)]

    def _begin_job(self) -> None:
        with self._lock:
            if self._job_id == (job_id := self._host.state_table.job_id):
                return
            if self._is_aborted_anywhere():
                self._reconnect_group()
            self._on_first_call(self)
            self._job_id = job_id

    def _is_aborted_anywhere(self) -> bool:
        key = f"{self._generation}/{_ABORTED_KEY}"
        return self._is_aborted or self._has_dead_peer() or bool(self._read_value(key))

    def _reconnect_group(self) -> None:
        self.abort_group()
        backends = self._list_backends()
        if not all(backend.supports_reconfigure for backend in backends):
            raise NbdistError(
                "this process group was aborted, and its backend cannot reconnect. Call "
                "init_process_group again, and wrap the model again"
            )
        proposal = secrets.randbits(62), [backend.get_reconfigure_handle() for backend in backends]
        with InterruptGuard() as interrupts:
            gathered = interrupts.acquire_collectively(
                lambda: self._members.exchange_objects(proposal, _RECONNECTION_NAME)
            )
            for abort in self._aborts:
                wait_for_call(abort, interrupts.raise_if_interrupted)
            generation, proposals = (
                gathered[0][0],
                dict(zip(self._members.ranks, gathered, strict=True)),
            )
            with record_connections(self._members) as connections, torch_groups.disable_watchdog():
                for index, backend in enumerate(backends):
                    handles = [proposals[rank][1][index] for rank in self._ranks]
                    torch_groups.reconnect_backend(backend, generation, handles)
            self._generation, self._connections = generation, connections
            self._is_device_connected = False
            self._call_counts, self._absent_states, self._is_aborted = Counter(), {}, False

    def _list_unmatched_ranks(self, finished_ranks: Collection[int]) -> list[int]:
        """Returns those of `finished_ranks` that lack the counterpart of a call of this rank."""
        own_counts, unmatched_ranks, available_count = self._call_counts.copy(), [], 0
        for rank in finished_ranks:
            counts = Counter[str](self._read_value(f"{self._generation}/{rank}"))
            index = self._ranks.index(rank)
            surplus = counts[f"{_SEND} {self._index}"] - own_counts[f"{_RECEIVE} {index}"]
            receive_count = counts[f"{_RECEIVE} {self._index}"] + counts[_ANY_SOURCE_RECEIVE]
            available_count += surplus
            if (
                own_counts[_COLLECTIVE] > counts[_COLLECTIVE]
                or own_counts[f"{_SEND} {index}"] > receive_count
                or surplus < 0
            ):
                unmatched_ranks.append(rank)
        is_last_rank = len(finished_ranks) == len(self._ranks) - 1
        if is_last_rank and own_counts[_ANY_SOURCE_RECEIVE] > available_count:
            return unmatched_ranks or list(finished_ranks)
        return unmatched_ranks

    def _get_ended_peer_states(self) -> dict[int, RankState]:
        peers = (rank for rank in self._ranks if rank != self._host.rank)
        states = {rank: self._host.get_rank_state(rank) for rank in peers}
        return {rank: state for rank, state in states.items() if state != RankState.RUNNING}

    def _has_dead_peer(self) -> bool:
        return RankState.DEAD in self._get_ended_peer_states().values()

    def _list_backends(self) -> list[Any]:
        process_group = self._get_process_group()
        return [] if process_group is None else torch_groups.list_backends(process_group)

    def _write_value(self, key: str, value: object) -> None:
        with suppress(dist.DistError):  # the rank that serves the store has died
            self._store.set(key, json.dumps(value))

    def _read_value(self, key: str) -> Any:
        """Returns None if no rank has written `key`, or the rank that serves the store has died."""
        with suppress(dist.DistError):
            return json.loads(self._store.get(key)) if self._store.check([key]) else None
        return None


def _is_device_call(call: Any) -> bool:
    """Equal on all ranks, although some may have no input, and a barrier has no tensor."""
    tensors = call.input_tensors or call.output_tensors
    return not tensors[0].is_cpu if tensors else accelerator.is_accelerator(call.device)


def create_peer_exit_error(
    call_name: str, call_site: str, absent_states: Mapping[int, RankState]
) -> NbdistError:
    """`absent_states` is keyed by the ranks that have left the job, while this one is running."""
    record = diagnosis.CallRecord(call_name, call_site)
    return diagnosis.create_fault_error(
        FaultKind.PEER_EXITED, record, absent_states, RankState.RUNNING
    )


def complete_aborts() -> None:
    """A device's library expects all ranks to abort, also those that had finished their calls."""
    for guard in list(_guards):
        if guard.has_device_library and guard._host.is_current and guard._is_aborted_anywhere():
            guard.abort_group()


def get_call_counts() -> dict[str, dict[str, int]]:
    """Returns the counts of the current world's groups, by group id."""
    return {g._get_group_id(): dict(g._call_counts) for g in _guards if g._host.is_current}


def describe_last_call() -> TorchWait | None:
    """Returns what the main thread's latest call needs from the peers."""
    if (call := _last_call) and (guard := call[0]()):
        return guard._describe_wait(*call[1:])
    return None


@contextmanager
def record_connections(members: Group) -> Iterator[set[Connection]]:
    """A collective. Fills a set with the connections that the block opens between `members`."""
    previous, connections = list_connections().keys(), set[Connection]()
    yield connections
    opened = list_connections().keys() - previous  # another thread may have opened some
    for peer_connections in members.exchange_objects(opened, "the connection of a process group"):
        connections |= opened & {(remote, local) for local, remote in peer_connections}
