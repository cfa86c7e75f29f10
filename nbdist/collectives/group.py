"""Groups: sets of ranks that make collective calls together."""

import operator
import pickle
import threading
import uuid
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, Protocol, cast

from nbdist.compat.torch_profiler import call_on_profiler_change
from nbdist.core import Channel, Fault, FaultKind, check_thread_allowed
from nbdist.errors import NbdistError
from nbdist.serialization import pickling
from nbdist.system import accelerator
from nbdist.system.rank_format import format_ranks

from . import diagnosis, profiler_events, stop_points
from .byte_transfers import allgather_bytes
from .diagnosis import CallKind, CallRecord
from .executor import CollectiveExecutor, Handle
from .host import Host, cache_on_host
from .operands import UnsupportedDeviceError, describe_operand
from .segments import open_shared_file, round_up_to_pages
from .transports.base import Array, GroupTransport, HostTransport, NullTransport, Transport
from .transports.shared_memory import get_channel_bytes
lazy from .transports.device.transport import DeviceTransport

_groups: weakref.WeakValueDictionary[int, Group] = weakref.WeakValueDictionary()
_NULL_TRANSPORT = NullTransport()


class JoinListener(Protocol):
    """State that must be synchronised when ranks call `join`, such as a wrapped optimizer's."""

    def prepare_for_join(self) -> object:
        """Returns None, or a value for the `join_attachments` of the ranks that continue."""

    def synchronize_after_join(self, last_rank: int, /) -> None: ...


class Group:
    """A set of ranks that make collective calls together. `nbdist.new_group` creates one.

    Attributes:
        ranks: The members' world ranks, in ascending order.
        size: The number of members.
        rank: This process's index in `ranks`, or -1 if it is not a member.
        local_size: The number of members on this host.
        local_rank: This process's index among those, or -1 if it is not a member.
    """

    def __init__(self, host: Host, ranks: Sequence[int], transport: GroupTransport | None) -> None:
        self.host = host
        self.ranks = tuple(ranks)
        self.size = len(self.ranks)
        self.rank = self.ranks.index(host.rank) if transport else -1
        self._local_ranks = host.filter_local_ranks(self.ranks)
        self.local_size = len(self._local_ranks)
        self.local_rank = self._local_ranks.index(host.rank) if transport else -1
        self.spans_hosts = len(host.group_by_host(self.ranks)) > 1
        self.member_transport = transport
        """Like `transport`, but never wrapped, and None if this process is not a member."""
        self.fast_path: HostTransport = _NULL_TRANSPORT
        """Gets each call first. Null while asynchronous calls, a join or a stop may be pending."""
        self.is_pair = False
        """Whether this is one of the internal groups from `get_pair_group`."""
        self.join_listeners = weakref.WeakValueDictionary[str, JoinListener]()
        """Keyed by a name that is equal on all ranks."""
        self.join_attachments: list[dict[str, Any]] = []
        """On an `active_subgroup`: the values that ranks sent when they joined, by listener."""
        self.executor: CollectiveExecutor | None = None
        self._device_transport: Transport | None = None
        self._active_subgroup: Group | None = None
        self._active_subgroup_job_id = 0
        _groups[id(self)] = self
        self.select_transport()

    def __repr__(self) -> str:
        return f"<nbdist group of {format_ranks(self.ranks)}>"

    @property
    def active_subgroup(self) -> Group:
        """The group of those members that are not waiting in `join`."""
        if self._active_subgroup and self._active_subgroup_job_id == self.host.state_table.job_id:
            return self._active_subgroup.active_subgroup
        return self

    def end_join(self) -> None:
        self._active_subgroup = None

    def select_transport(self) -> None:
        """While `torch.profiler` is active, records each call, and so has no fast path."""
        transport: HostTransport = self.member_transport or _NULL_TRANSPORT
        if profiler_events.is_profiler_active:
            transport = profiler_events.RecordingTransport(transport, self.host.rank)
        self.transport = transport
        default = transport if isinstance(transport, Channel) else _NULL_TRANSPORT
        self._idle_fast_path: HostTransport = getattr(transport, "fast_path", default)
        self.disable_fast_path()

    def get_transport(self, device: Any) -> Transport:
        """Selects the transport for data with tensors on the GPU `device`, or None for no GPU."""
        if device is None:
            return self.transport
        if self._device_transport is None:
            self._device_transport = DeviceTransport(weakref.proxy(self))
        return self._device_transport

    def wait_for_pending_calls(self) -> None:
        """Precedes each call that bypasses the fast path, and restores that path.

        It waits for this group's asynchronous calls, and is the point at which a job stops.
        """
        if self.fast_path is self.member_transport:
            return
        self._check_membership()
        if not (self.executor and self.is_executor_thread()):
            if self.executor:
                self.executor.drain_queue()
            if self.active_subgroup is self:
                self.fast_path = self._idle_fast_path
        # Last, since another thread sets this and then disables the fast path.
        if stop_points.policy.requested_job_id >= self.host.state_table.job_id:
            self.disable_fast_path()
            self._stop_if_due()

    def disable_fast_path(self) -> None:
        """Makes the next call pass through `wait_for_pending_calls`. Thread-safe."""
        self.fast_path = _NULL_TRANSPORT

    def is_executor_thread(self) -> bool:
        """Whether the current thread runs this group's asynchronous calls, as in a callback."""
        return self.executor is not None and threading.current_thread() is self.executor.thread

    def submit_call(
        self, function: Callable[[], Any], device: Any = None, name: str = "call", *operands: Any
    ) -> Handle:
        """Runs `function` asynchronously. `device` is its GPU, if any; the rest is for profiles."""
        self._check_membership()
        try:
            check_thread_allowed()
        except Fault as fault:
            raise self.diagnose_fault(fault, "an asynchronous call") from None
        self.disable_fast_path()
        if profiler_events.is_profiler_active:
            function = profiler_events.record_async_call(function, name, operands)
        self.executor = self.executor or CollectiveExecutor()
        return self.executor.submit_call(accelerator.bind_to_side_stream(device, function))

    def validate_rank(self, rank: int) -> int:
        """Returns the user's `rank` as a plain integer. Raises if it is not a member."""
        if operator.index(rank) not in self.ranks:
            raise ValueError(f"there is no rank {rank} among {format_ranks(self.ranks)}")
        return operator.index(rank)

    def validate_arguments[T](
        self, validate: Callable[[], T], describe_call: Callable[[], str] | None = None
    ) -> T:
        """Returns `validate()`, which checks and converts the arguments of a call.

        If that raises, this rank reports the error to its peers in place of the call. Otherwise,
        if the error were caught, this rank's next call would pair with the peers' current one.
        """
        try:
            return validate()
        except Exception as error:
            is_mismatch = isinstance(error, UnsupportedDeviceError)
            self.report_local_error(
                error, describe_call() if describe_call and is_mismatch else None
            )
            raise

    def report_local_error(self, error: BaseException, description: str | None = None) -> None:
        """Makes the peers' current call fail with `error`.

        With a `description` of this rank's call, differing calls are reported as a mismatch.
        """
        self.wait_for_pending_calls()
        active = self.active_subgroup
        try:
            active.transport.barrier(description or "local error", None)
        except Fault as fault:
            if description:
                active.handle_fault(fault, description)
            with suppress(NbdistError):
                active.handle_fault(fault, f"{type(error).__name__}: {error}", "local_error")

    def run_collective[T](
        self, collective: Callable[[HostTransport], T], describe_call: Callable[[], str]
    ) -> T:
        """Runs a collective that needs all members, in program order, and translates its faults."""
        self.wait_for_pending_calls()
        if self.active_subgroup is not self:
            joined = format_ranks(set(self.ranks) - set(self.active_subgroup.ranks))
            error = NbdistError(
                f"{describe_call()} is refused: with {joined} in join(), only allreduce works"
            )
            self.report_local_error(error)
            raise error
        try:
            return collective(self.transport)
        except Fault as fault:
            raise self.diagnose_fault(fault, describe_call()) from None

    def try_fast_allreduce(self, x: object, op: object) -> bool:
        """Reduces `x` in place among all members. Returns False if the fast path declines."""
        try:
            return self.fast_path.allreduce(x, op, True, "") is not None
        except Fault as fault:
            description = f"all_reduce({op}) {describe_operand(x)} on cpu"
            raise self.diagnose_fault(fault, description) from None

    def diagnose_fault(self, fault: Fault, description: str) -> NbdistError:
        """Returns the error for a fault in the described call. A collective after a mismatch."""
        return self._create_error(fault, CallRecord(description, diagnosis.get_call_site()))[0]

    def handle_fault(
        self, fault: Fault, description: str, kind: CallKind = "other", attachment: object = None
    ) -> None:
        """Raises the error for `fault`, unless it only means that an allreduce matched a `join`.

        In that case it updates `active_subgroup`, on which the caller retries the allreduce.
        """
        record = CallRecord(description, diagnosis.get_call_site(), kind, attachment)
        error, records = self._create_error(fault, record)
        if {record.kind for record in records.values()} != {"allreduce", "join"}:
            raise error from None
        ranks = [rank for rank, record in records.items() if record.kind != "join"]
        # Set up through this group, because another thread may be using the pair groups.
        active = _create_group(self.host, ranks, self.ranks, self._broadcast_from_leaders)
        attachments = [record.attachment for record in records.values() if record.attachment]
        active.join_attachments = self.join_attachments + attachments
        if active.member_transport:
            self.disable_fast_path()
            self._active_subgroup = active
            self._active_subgroup_job_id = self.host.state_table.job_id

    def exchange_objects[T](self, value: T, label: str) -> list[T]:
        """Allgathers an internal object. `label` must match on all ranks, and appears in errors."""
        data = pickle.dumps(value)
        parts = self.run_collective(
            lambda transport: allgather_bytes(transport, data, label), lambda: label
        )
        return list(map(unpickle_on_rank, parts))

    def allocate_arena(self, nbytes: int, label: str) -> Array:
        """A collective that gives each rank zero-filled memory, which is reduced without a copy."""
        stride = round_up_to_pages(nbytes or 1)
        with self.open_shared_file(stride * self.local_size, label) as fd:
            memory: Array = cast(GroupTransport, self.member_transport).add_arena(fd, stride)
        return memory[:nbytes]

    def open_shared_file(self, nbytes: int, label: str) -> AbstractContextManager[int]:
        """A collective that opens a new zero-filled file on each host."""
        leader = self.ranks.index(self._local_ranks[0])
        return open_shared_file(
            nbytes, self.rank == leader, lambda path: self.exchange_objects(path, label)[leader]
        )

    def _check_membership(self) -> None:
        if not self.member_transport:
            raise ValueError(
                f"rank {self.host.rank} is not in the group of {format_ranks(self.ranks)}"
            )

    def _stop_if_due(self) -> None:
        active = self.active_subgroup
        if stop_points.policy.should_stop(
            active.size, is_pair=self.is_pair, is_asynchronous=self.is_executor_thread()
        ):
            try:
                active.transport.barrier("stop point", None)
            except Fault as fault:
                active.handle_fault(fault, "a stop point", "stop")
            stop_points.raise_stop(self.host.state_table.job_id, active.size)

    def _broadcast_from_leaders(self, text: str) -> tuple[str, str]:
        try:
            parts = allgather_bytes(self.transport, text.encode(), "join")
        except Fault as fault:
            raise self.diagnose_fault(fault, "the handling of join()") from None
        leader = self.ranks.index(self._local_ranks[0])
        return bytes(parts[0]).decode(), bytes(parts[leader]).decode()

    def _create_error(
        self, fault: Fault, record: CallRecord
    ) -> tuple[NbdistError, dict[int, CallRecord]]:
        """Returns the error for `fault`, and after a mismatch also each rank's call.

        If the cause is a stop, it raises the interrupt instead.
        """
        kind, absent_indices = fault.args
        if not self.host.is_current:
            return diagnosis.create_other_world_error(record, bool(self.host.parent)), {}
        if kind != FaultKind.MISMATCH:
            stop_points.policy.handle_failed_call()
            absent = [self.ranks[index] for index in absent_indices]
            states = {rank: self.host.get_rank_state(rank) for rank in absent}
            local_state = self.host.state_table.get_state(self.host.rank)
            return diagnosis.create_fault_error(kind, record, states, local_state), {}
        # Only fingerprints were compared. All ranks saw them differ, so all reach this allgather.
        call_number = self.transport.call_count
        try:
            parts = allgather_bytes(self.transport, pickle.dumps(record), "mismatch")
        except Fault as second_fault:
            return self._create_error(second_fault, record)
        records = dict(zip(self.ranks, map(unpickle_on_rank, parts), strict=True))
        if any(record.kind == "stop" for record in records.values()):
            stop_points.raise_stop(self.host.state_table.job_id, self.size)
        return diagnosis.create_mismatch_error(records, call_number), records


def create_subgroup(host: Host, ranks: Sequence[int]) -> Group:
    """A collective of `ranks` only, which communicate through their pair groups."""
    if host.rank not in ranks:
        return Group(host, ranks, None)
    label = f"new_group({list(ranks)})"

    def broadcast_from_first(members: Sequence[int], text: str) -> str:
        for peer in members[1:] if host.rank == members[0] else members[:1]:
            text = get_pair_group(host, peer).exchange_objects(text, label)[0]
        return text

    def broadcast_from_leaders(text: str) -> tuple[str, str]:
        first_text, local_ranks = broadcast_from_first(ranks, text), host.filter_local_ranks(ranks)
        if local_ranks[0] == ranks[0]:
            return first_text, first_text
        return first_text, broadcast_from_first(local_ranks, text)

    return _create_group(host, ranks, ranks, broadcast_from_leaders)


def _create_group(
    host: Host,
    ranks: Sequence[int],
    participants: Sequence[int],
    broadcast_from_leaders: Callable[[str], tuple[str, str]],
) -> Group:
    """A collective of `participants` that creates the group of `ranks`, a subset of them.

    `broadcast_from_leaders` is a collective that returns the argument of the first participant,
    which names the group, and that of the first participant on this host, which creates the file.
    """
    name = ""

    def broadcast_path(path: str) -> str:
        nonlocal name
        name, local_text = broadcast_from_leaders(f"{uuid.uuid4().hex} {path}")
        return local_text.partition(" ")[2]

    nbytes = get_channel_bytes(len(host.filter_local_ranks(ranks)))
    is_leader = host.rank == host.filter_local_ranks(participants)[0]
    with open_shared_file(nbytes, is_leader, broadcast_path) as fd:
        transport = host.create_transport(name, ranks, fd) if host.rank in ranks else None
        return Group(host, ranks, transport)


@cache_on_host
def get_pair_group(host: Host, peer: int, channel_index: int = 0) -> Group:
    """Returns a group of this rank and `peer`, without contacting `peer`."""
    low, high = sorted((host.rank, peer))
    group = Group(host, (low, high), host.create_pair_transport(low, high, channel_index))
    group.is_pair = True
    return group


def list_groups() -> list[Group]:
    """Returns this process's live groups. Thread-safe."""
    return [group for reference in _groups.valuerefs() if (group := reference())]


def try_matching_call(collective: Callable[[HostTransport], Any], transport: HostTransport) -> bool:
    """Returns whether all ranks made the same call. If not, all get False and stay in sync."""
    try:
        return collective(transport) is not None
    except Fault as fault:
        if fault.args[0] == FaultKind.MISMATCH:
            return False
        raise


def unpickle_on_rank(data: Any, buffers: Sequence[Any] = ()) -> Any:
    """Unpickles `data`, and puts GPU tensors on this rank's GPU."""
    return pickling.loads(memoryview(data), buffers, accelerator.get_current_device)


def _set_profiler_active(is_active: bool) -> None:
    profiler_events.is_profiler_active = is_active
    for group in list_groups():
        group.select_transport()


call_on_profiler_change(_set_profiler_active)
