"""Autograd hooks that detect each accumulated gradient, and the end of a backward pass."""

import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from nbdist.collectives.executor import Handle
from nbdist.collectives.group import Group
from nbdist.compat.torch import get_current_autograd_node
from nbdist.errors import NbdistError

from .overlap import OverlapTuner
from .reducer import GradientReducer

type BucketSlot = tuple[int, int] | None
"""A bucket's index and a parameter's index in it. None if its gradient needs no handling."""
type ClaimStack = list[tuple[weakref.ref[BackwardHookManager], BucketSlot]]
"""The hook managers of one parameter. The last one that is alive receives its gradients."""

# A parameter gets one hook, however often a notebook reruns the cell that wraps its optimizer.
# References are weak, because a reference cycle through a hook is never collected.
_claims_by_parameter = WeakIdKeyDictionary()

# Not a WeakSet, whose callbacks would swallow a KeyboardInterrupt.
_active_passes: list[weakref.ref[_BackwardPass]] = []


class BackwardListener(Protocol):
    """Receives the events of the backward passes that reach its reducer's parameters."""

    group: Group
    reducer: GradientReducer

    def begin_pass(self) -> None:
        """Called when the first gradient of a pass has been accumulated."""

    def allows_overlap(self) -> bool:
        """Returns whether buckets may be reduced before the current pass ends."""

    def end_pass(self, started_reductions: list[Handle]) -> None:
        """Called when a pass succeeds, with a handle for each bucket that was started early."""


class BackwardHookManager:
    """Reports the passes that reach `parameters` to `listener`, while both objects are alive."""

    def __init__(self, listener: BackwardListener, parameters: list[Tensor]) -> None:
        reducer = listener.reducer
        self._listener = weakref.ref(listener)
        self._buckets = reducer.buckets
        self._state_table = listener.group.host.state_table
        self._current_pass: Callable[[], _BackwardPass | None] = lambda: None
        self.overlap_tuner = OverlapTuner(is_possible=len(self._buckets) > 1 and reducer.has_peers)
        if self.overlap_tuner.decision is None and reducer.spans_hosts:
            self.overlap_tuner.decision = True  # a network transfer needs no spare CPU
        slots_by_id = {
            id(parameter): (bucket_index, parameter_index)
            for bucket_index, bucket in enumerate(self._buckets)
            for parameter_index, parameter in enumerate(bucket.parameters)
            if self.overlap_tuner.decision is not False or bucket.is_packed_early(parameter_index)
        }
        self._slots = [(parameter, slots_by_id.get(id(parameter))) for parameter in parameters]
        self._has_all_claims = False
        self.claim_parameters()

    def claim_parameters(self) -> None:
        """Routes the parameters' gradients to this manager, instead of another optimizer's."""
        if self._has_all_claims:
            return
        for parameter, slot in self._slots:
            claims = _get_or_create_claims(parameter)
            claims[:] = [claim for claim in claims if claim[0]() not in (None, self)]
            if claims and (previous_manager := claims[-1][0]()):
                previous_manager._has_all_claims = False
            claims.append((weakref.ref(self), slot))
        self._has_all_claims = True

    def receives_gradient(self, parameter: Tensor) -> bool:
        managers = (reference() for reference, _ in _claims_by_parameter.get(parameter, [])[::-1])
        return next(filter(None, managers), None) is self

    def handle_gradient(self, slot: BucketSlot) -> None:
        current = self._current_pass()
        if current is None or current.is_finished or current.job_id != self._state_table.job_id:
            if not (listener := self._listener()):
                return
            listener.begin_pass()
            current = _BackwardPass(listener, self.overlap_tuner)
            # Only autograd's callback holds the pass, so it is freed if backward() raises. A flag
            # would stay set.
            self._current_pass = weakref.ref(current)
            torch.autograd.graph.queue_callback(current.handle_graph_task_end)
        if slot:
            if current.is_overlap_candidate:
                current.mark_gradient_ready(*slot)
            if (bucket := self._buckets[slot[0]]).is_packed_early(slot[1]):
                bucket.pack_gradient_early(slot[1])
            if current.is_overlapping:
                current.start_ready_buckets()


@contextmanager
def suspend_claims() -> Iterator[None]:
    """The block's optimizers and the others never receive each other's gradients."""
    stacks = list(_claims_by_parameter.values())  # retained, so that their ids stay unique
    previous_claims = {id(claims): claims.copy() for claims in stacks}
    for claims in stacks:
        claims.clear()
    try:
        yield
    finally:
        for parameter, claims in list(_claims_by_parameter.items()):
            claims[:] = previous_claims.get(id(claims), [])
            if id(claims) not in previous_claims:  # the end of a trial removes its hooks
                del _claims_by_parameter[parameter]


def _get_or_create_claims(parameter: Tensor) -> ClaimStack:
    """Registers the parameter's hook on first use."""
    if parameter not in _claims_by_parameter:
        _claims_by_parameter[parameter], was_trainable = [], parameter.requires_grad
        parameter.requires_grad_(True)  # a frozen parameter may be unfrozen later
        hook = partial(_dispatch_gradient, _claims_by_parameter[parameter])
        parameter.register_post_accumulate_grad_hook(hook)
        parameter.requires_grad_(was_trainable)
    claims: ClaimStack = _claims_by_parameter[parameter]
    return claims


def _dispatch_gradient(claims: ClaimStack, _: Tensor) -> None:
    while claims:
        manager_reference, slot = claims[-1]
        if hook_manager := manager_reference():
            hook_manager.handle_gradient(slot)
            return
        claims.pop()


class _BackwardPass:
    """One listener's state during one outermost `backward()` call."""

    def __init__(self, listener: BackwardListener, tuner: OverlapTuner) -> None:
        self.job_id = listener.group.host.state_table.job_id
        self.is_finished = False
        self.is_overlap_candidate = tuner.decision is not False and listener.allows_overlap()
        """Whether ready gradients are tracked, and the pass is timed."""
        self.is_overlapping = self.is_overlap_candidate and tuner.should_overlap()
        self._listener = listener
        self._tuner = tuner
        self._start_time = time.perf_counter()
        self._initial_call_count = listener.group.transport.call_count
        self._ready_indices: list[set[int]] = [set() for _ in listener.reducer.buckets]
        self._started_reductions: list[Handle] = []
        self._job_and_thread = self.job_id, threading.get_ident()
        _active_passes[:] = [*(ref for ref in _active_passes if ref()), weakref.ref(self)]

    def mark_gradient_ready(self, bucket_index: int, parameter_index: int) -> None:
        # A layer that reentrant checkpoints share gets several gradients in one pass.
        if parameter_index in self._ready_indices[bucket_index]:
            self._tuner.decision = self.is_overlapping = False
            if bucket_index < len(self._started_reductions):
                raise NbdistError(
                    "a parameter got a second gradient in one backward pass, while its first was "
                    "being averaged. Call zero_grad() and run the step again."
                )
        self._ready_indices[bucket_index].add(parameter_index)

    def start_ready_buckets(self) -> None:
        """Starts reductions in bucket order, except the last, which has nothing to overlap with."""
        reducer = self._listener.reducer
        for index in range(len(self._started_reductions), len(reducer.buckets) - 1):
            if len(self._ready_indices[index]) < len(reducer.buckets[index].parameters):
                return
            self._started_reductions.append(reducer.start_bucket_reduction(index))

    def handle_graph_task_end(self) -> None:
        """Finishes the pass, unless the autograd task that ended is nested in another."""
        if outer_node := get_current_autograd_node():
            # The task was that of a reentrant checkpoint, which runs inside `outer_node`.
            def queue_on_outer_task(*_: Any) -> None:
                hook.remove()
                torch.autograd.graph.queue_callback(self.handle_graph_task_end)

            hook = outer_node.register_hook(queue_on_outer_task)
            return
        # Autograd may reach the optimizers that share a pass in a different order on each rank,
        # so the first callback finishes all of them, sorted by a name that the ranks share.
        candidates = {self, *filter(None, (ref() for ref in _active_passes))}
        ending_passes = [
            candidate
            for candidate in candidates
            if candidate._job_and_thread == self._job_and_thread and not candidate.is_finished
        ]
        for ending in ending_passes:
            ending.is_finished = True
        for ending in sorted(ending_passes, key=lambda ending: ending._listener.reducer.name):
            ending._notify_listener(is_only_listener=len(ending_passes) == 1)

    def _notify_listener(self, is_only_listener: bool) -> None:
        has_other_collectives = (
            not self._started_reductions
            and self._listener.group.transport.call_count != self._initial_call_count
        )
        # Overlapped reductions would interleave with other calls in a rank-dependent order.
        if has_other_collectives or not is_only_listener:
            self._tuner.decision = False
        self._listener.end_pass(self._started_reductions)
        if self.is_overlap_candidate:
            self._tuner.record_duration(time.perf_counter() - self._start_time)
