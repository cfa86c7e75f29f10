"""Matches Horovod calls across ranks by kind and name, in whatever order they are submitted.

Ranks with pending calls negotiate in rounds: they exchange the signatures of their pending calls,
and execute the calls that are pending on all of them.

A blocking call on a rank with no pending call takes a fast path: it goes directly to the transport,
whose mismatch check shows whether all ranks made the same call. If they did not, the failed attempt
serves as the barrier that starts a round.
"""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nbdist.collectives import allreduce
from nbdist.collectives.executor import Handle, track_handle
from nbdist.collectives.group import Group, try_matching_call
from nbdist.collectives.operands import get_device
from nbdist.errors import MismatchError, NbdistError
from nbdist.system import accelerator
from nbdist.system.rank_format import format_rank_table, format_ranks

_INITIAL_BACKOFF_SECONDS = 1e-5
_MAX_BACKOFF_SECONDS = 0.002

type CallKey = tuple[str, str | None, int]
"""A call's kind and name, and its 1-based index among the pending calls that share both."""

_JOIN_KEY: CallKey = ("join", None, 1)

_reserved_names: set[tuple[object, ...]] = set()
"""The names submitted since this rank last waited or polled, which cannot be submitted again.

Whether a call is still pending depends on timing, so a refusal on that basis would differ by rank.
"""


class HorovodInternalError(MismatchError):
    """The ranks made different Horovod calls, or passed incompatible arguments to one."""


class CallSignature(NamedTuple):
    """The properties of a call that must be equal on all ranks."""

    description: str
    op: str = ""
    """The transport's operator for an allreduce that can be fused; otherwise empty."""
    layout: tuple[tuple[tuple[int, ...], Any], ...] = ()
    """For an allreduce, the shape and dtype of each array."""


class Request(NamedTuple):
    """One rank's side of a call."""

    kind: str
    name: str | None
    signature: CallSignature
    execute: Callable[[Group], Any]
    """Runs once the call is matched, and returns its result."""
    tensors: Sequence[Tensor] = ()
    arrays: Sequence[Any] = ()
    """For an allreduce, the memory that the matcher reduces in place before `execute`."""


class CallHandle(Handle):
    """A submitted request. Horovod's asynchronous functions return one."""

    def __init__(self, matcher: CallMatcher, request: Request) -> None:
        super().__init__()
        self.kind, self.name, self.signature, execute, tensors, self.arrays = request
        self._matcher = matcher
        self.qualified_name = matcher, matcher.group.host.state_table.job_id, self.kind, self.name
        device = next(
            (tensor.device for tensor in tensors if accelerator.is_on_device(tensor)), None
        )
        # Both modes are thread-local, and an inference tensor is writable only in inference mode.
        mode = torch.inference_mode if torch.is_inference_mode_enabled() else torch.no_grad
        self._execute = accelerator.bind_to_current_stream(device, mode()(execute))
        self.wait_for_inputs = accelerator.bind_to_current_stream(device, lambda: None)

    def wait(self) -> Any:
        self._matcher.awaited_call = self
        _reserved_names.clear()
        return super().wait()

    def poll_completion(self) -> bool:
        """Like `done`, but releases the reserved names, except its own if it returns False."""
        is_done = self.done()
        _reserved_names.intersection_update([] if is_done else [self.qualified_name])
        return is_done

    def execute_request(self, group: Group) -> None:
        self._result = self._execute(group)
        self.set_finished()


class CallMatcher:
    """Holds one process set's pending calls, and negotiates them on `group`'s executor."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.awaited_call: CallHandle | None = None
        """The call that this rank most recently began to wait for, to detect deadlocks."""
        self._pending_calls: list[CallHandle] = []
        self._job_id = 0
        self._lock = threading.Lock()

    def is_idle(self) -> bool:
        return not (_reserved_names or (self.group.executor and self.group.executor.is_busy))

    def try_fast_allreduce(self, arrays: list[Any], op: str, label: str) -> bool:
        """The fast path of a blocking, in-place allreduce.

        If it returns False, a round has started: call `submit_request` with `is_round_started`.
        """
        transport = self.group.get_transport(next(filter(None, map(get_device, arrays)), None))
        return self._try_collective(lambda _: transport.allreduce(arrays, op, True, label))

    def run_request(self, request: Request) -> Any:
        """Makes a blocking call other than a dense allreduce, and returns its result."""
        label = f"{request.kind} {request.name!r} {request.signature.description}"
        is_fast_path = self.is_idle()
        if is_fast_path and self._try_collective(methodcaller("barrier", label, None)):
            return request.execute(self.group)
        return self.submit_request(request, is_round_started=is_fast_path).wait()

    def submit_request(self, request: Request, is_round_started: bool = False) -> CallHandle:
        call, kind, name = CallHandle(self, request), request.kind, request.name
        with self._lock:
            if self._job_id != self.group.host.state_table.job_id:
                self._job_id, self._pending_calls = self.group.host.state_table.job_id, []
            self._pending_calls = [other for other in self._pending_calls if not other.done()]
            if call.qualified_name in _reserved_names:
                raise ValueError(
                    f"{kind} with name={name!r} is already pending; "
                    "synchronize it first, or use another name"
                )
            if name is not None:
                _reserved_names.add(call.qualified_name)
            self._pending_calls.append(call)
        try:
            track_handle(call)
            self.group.submit_call(partial(self._negotiate_until_done, call, is_round_started))
        except BaseException:
            call.set_finished(NbdistError(f"the {kind} call could not be submitted"))
            raise
        return call

    def _negotiate_until_done(self, call: CallHandle, is_round_started: bool) -> None:
        backoff_seconds = _INITIAL_BACKOFF_SECONDS
        try:
            while not call.done():
                if not is_round_started:
                    # A mismatch is harmless here: it makes a peer on the fast path join the round.
                    self._try_collective(methodcaller("barrier", "round", None))
                is_round_started = False
                if not self._run_round():
                    backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)
                    time.sleep(backoff_seconds)
        except Exception as error:
            for pending_call in self._index_pending_calls().values():
                pending_call.set_finished(error)

    def _try_collective(self, collective: Callable[[Any], Any]) -> bool:
        """Returns whether all ranks made the same transport call."""
        return self.group.run_collective(
            partial(try_matching_call, collective), lambda: "a Horovod call"
        )

    def _index_pending_calls(self) -> dict[CallKey, CallHandle]:
        with self._lock:
            calls = [call for call in self._pending_calls if not call.done()]
        counts = Counter[tuple[str, str | None]]()
        calls_by_key: dict[CallKey, CallHandle] = {}
        for call in calls:
            counts[call.kind, call.name] += 1
            calls_by_key[call.kind, call.name, counts[call.kind, call.name]] = call
        return calls_by_key

    def _run_round(self) -> bool:
        """Runs one negotiation round, and returns whether any call was matched."""
        awaited_call, local_calls = self.awaited_call, self._index_pending_calls()
        awaited_key = next((key for key, call in local_calls.items() if call is awaited_call), None)
        message = {key: call.signature for key, call in local_calls.items()}, awaited_key
        messages = self.group.exchange_objects(message, "a round of Horovod's calls")

        # A rank in join() does not block the others, so it is neither matched nor deadlocked.
        pending_by_rank, awaited_by_rank = {}, {}
        for rank, (signatures, key) in zip(self.group.ranks, messages, strict=True):
            if _JOIN_KEY not in signatures:
                pending_by_rank[rank], awaited_by_rank[rank] = signatures, key
        if not pending_by_rank:
            local_calls[_JOIN_KEY].execute_request(self.group)
            return True

        matched = {
            key: {rank: pending[key] for rank, pending in pending_by_rank.items()}
            for key in next(iter(pending_by_rank.values()))
            if all(key in pending for pending in pending_by_rank.values())
        }
        if matched:
            self._execute_matched_calls(matched, local_calls)
        elif awaited_call and self.group.host.rank in awaited_by_rank:
            _fail_if_deadlocked(awaited_call, awaited_by_rank)
        return bool(matched)

    def _execute_matched_calls(
        self,
        matched: dict[CallKey, dict[int, CallSignature]],
        local_calls: dict[CallKey, CallHandle],
    ) -> None:
        """Fuses the allreduces by operator. On a rank in join(), `local_calls` lacks the keys."""
        arrays_by_op: defaultdict[str, list[Any]] = defaultdict(list)
        accepted_calls = []
        for key, signatures in matched.items():
            call, signature = local_calls.get(key), next(iter(signatures.values()))
            if conflict := self._describe_conflict(key, signatures):
                if call:
                    call.set_finished(HorovodInternalError(conflict))
            elif call:
                accepted_calls.append(call)
                if signature.op:
                    call.wait_for_inputs()
                    arrays_by_op[signature.op] += call.arrays
            elif signature.op:  # a rank in join() contributes zeros
                arrays_by_op[signature.op] += [_create_zeros(*item) for item in signature.layout]
        for op, arrays in arrays_by_op.items():
            allreduce(arrays, op, inplace=True, group=self.group)
        for call in accepted_calls:
            call.execute_request(self.group)

    def _describe_conflict(self, key: CallKey, signatures: dict[int, CallSignature]) -> str:
        """Returns why the call cannot run with these signatures by rank, or "" if it can."""
        first = next(iter(signatures.values()))
        if any(signature != first for signature in signatures.values()):
            descriptions = {rank: signature.description for rank, signature in signatures.items()}
            return f"the ranks disagree in {_format_key(key)}\n{format_rank_table(descriptions)}"
        joined_ranks = set(self.group.ranks) - set(signatures)
        if joined_ranks and first.op not in ("sum", "mean"):
            return (
                f"{_format_key(key)} cannot run with {format_ranks(joined_ranks)} in join(); "
                "only allreduce with Sum or Average can. Move the call after join()."
            )
        return ""


def _fail_if_deadlocked(call: CallHandle, awaited_by_rank: dict[int, Any]) -> None:
    """After a round without a match: if every rank is blocked, none can submit the missing call."""
    if all(awaited_by_rank.values()):
        table = format_rank_table({rank: _format_key(key) for rank, key in awaited_by_rank.items()})
        call.set_finished(HorovodInternalError(f"the ranks wait for different calls\n{table}"))


def _create_zeros(shape: tuple[int, ...], dtype: Any) -> Any:
    """A NumPy `dtype` denotes host memory, and a torch `dtype` a tensor on this rank's GPU."""
    if isinstance(dtype, np.dtype):
        return np.zeros(shape, dtype)
    return torch.zeros(shape, dtype=dtype, device=accelerator.get_current_device())


def _format_key(key: CallKey) -> str:
    kind, name, _ = key
    return kind if name is None else f"{kind} {name!r}"
