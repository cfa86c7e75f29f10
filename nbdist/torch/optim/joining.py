"""Carries an optimizer's gradients and schedules through `join`.

A rank that joins with gradients that were not averaged sends them to the ranks that continue, whose
next averaging includes them. Afterwards, all ranks have the gradients of the last ones to join.
"""

import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor
from torch.optim import Optimizer

from nbdist.collectives.group import Group

from ..algorithms import Algorithm
from ..recovery.schedules import broadcast_schedules
from ..sparse import average_sparse_gradient
from ..state import list_parameters
from .backward import BackwardHookManager
from .plateaus import PlateauState, get_plateau_state, require_common_metric


class Accumulation(NamedTuple):
    """The progress of a rank's gradients towards a step."""

    pending_pass_count: int
    is_averaged: bool
    is_divided: bool


class AveragerInterface(Protocol):
    """What a `JoinHandler` needs from the `GradientAverager` that holds it."""

    hook_manager: BackwardHookManager
    last_pass_job_id: int

    def get_accumulation(self) -> Accumulation: ...

    def set_accumulation(self, accumulation: Accumulation) -> None: ...


class _JoinedGradients(NamedTuple):
    """The gradients with which a rank entered `join`, in the order of the parameters."""

    pass_count: int
    gradients: list[Tensor | None]


class JoinHandler:
    """One optimizer's `JoinListener`. `name` is equal on all ranks."""

    def __init__(self, averager: AveragerInterface, algorithm: Algorithm, name: str) -> None:
        self.averager: AveragerInterface = weakref.proxy(averager)
        self.name = f"{name} gradients"
        self._algorithm = algorithm
        self._group = algorithm.group
        self._active_group_at_join = self._group
        self.get_optimizer = weakref.ref(algorithm.optimizer.zero_grad.__self__)  # type: ignore[attr-defined]
        """The proxy's referent, which owns this handler and all that it uses."""
        self._retained_optimizer: Optimizer | None = None
        self._plateau_state_at_join = PlateauState([], {})
        self._group.join_listeners[self.name] = self

    def prepare_for_join(self) -> _JoinedGradients | None:
        # A dropped optimizer must not be garbage-collected while the ranks synchronize it.
        self._retained_optimizer = self.get_optimizer()
        if self._retained_optimizer is None:
            self._group.join_listeners.pop(self.name, None)
            return None
        self._active_group_at_join = self._group.active_subgroup
        self._plateau_state_at_join = get_plateau_state(self._retained_optimizer)
        pass_count = self.averager.get_accumulation().pending_pass_count
        if not (pass_count and self._algorithm.is_plain_averaging):
            return None
        gradients = [p.grad for p in list_parameters(self._algorithm.optimizer)]
        return _JoinedGradients(pass_count, [g if g is None else g.cpu() for g in gradients])

    def merge_joined_gradients(self, divides_by_pass_count: bool) -> int:
        """Adds the gradients that ranks sent on joining, and returns the number of those ranks.

        The result's mean over the active ranks is the mean over these and the senders. That holds
        both before and after the active ranks have averaged.
        """
        active = self._group.active_subgroup
        return 0 if active is self._group else self._merge_gradients(active, divides_by_pass_count)

    def merge_before_pass(self) -> None:
        """Like `merge_joined_gradients`, but leaves the result to a later averaging."""
        if self._group.active_subgroup is not self._group:
            pass_count = self.averager.get_accumulation().pending_pass_count
            if self.merge_joined_gradients(False):
                self.averager.set_accumulation(Accumulation(max(1, pass_count), False, False))

    def synchronize_after_join(self, last_rank: int) -> None:
        group, averager = self._group, self.averager
        _optimizer, self._retained_optimizer = self._retained_optimizer, None
        if not self._algorithm.is_plain_averaging:
            return
        optimizer = self._algorithm.optimizer
        active, self._active_group_at_join = self._active_group_at_join, group
        accumulation = averager.get_accumulation()
        # An unused optimizer must not touch gradients that belong to its successor.
        is_in_use = averager.last_pass_job_id == group.host.state_table.job_id
        if self._merge_gradients(active, False):
            accumulation = Accumulation(max(1, accumulation.pending_pass_count), False, False)
        has_gradients = is_in_use or accumulation.pending_pass_count > 0
        status = active.ranks, accumulation, has_gradients, self._plateau_state_at_join
        statuses = dict(zip(group.ranks, group.exchange_objects(status, "join()"), strict=True))
        last_ranks = statuses[last_rank][0]
        accumulation = max(statuses[rank][1] for rank in last_ranks)
        is_uneven = len(last_ranks) < group.size
        if is_uneven and "initial_lr" in optimizer.param_groups[0]:  # which schedulers set
            broadcast_schedules([self.get_optimizer()], last_rank, group)  # type: ignore[list-item]
        if any(statuses[rank][2] for rank in group.ranks):
            if is_uneven:
                self._distribute_gradients(
                    last_ranks if accumulation.pending_pass_count else [last_rank]
                )
            averager.set_accumulation(accumulation)
        require_common_metric({rank: status[3] for rank, status in statuses.items()}, last_rank)

    def _merge_gradients(self, active: Group, divides_by_pass_count: bool) -> int:
        received = [each.pop(self.name) for each in active.join_attachments if self.name in each]
        if not received:
            return 0
        rank_count = active.size + len(received)
        for index, parameter in enumerate(list_parameters(self._algorithm.optimizer)):
            terms = [] if parameter.grad is None else [parameter.grad * (active.size / rank_count)]
            for pass_count, gradients in received:
                if (gradient := gradients[index]) is not None:
                    divisor = rank_count * (pass_count if divides_by_pass_count else 1)
                    terms.append(gradient.to(parameter.device) / divisor)
            if terms:
                first, *others = sorted(terms, key=lambda term: term.is_sparse)
                _assign_gradient(parameter, sum(others, first))
        return len(received)

    def _distribute_gradients(self, source_ranks: Sequence[int]) -> None:
        """Gives all ranks the mean of the gradients of `source_ranks`."""
        group = self._group
        weight = group.size / len(source_ranks)
        for parameter in list_parameters(self._algorithm.optimizer):
            gradient = parameter.grad if group.host.rank in source_ranks else None
            term = None if gradient is None else gradient * weight
            _assign_gradient(parameter, average_sparse_gradient(term, parameter, group))


def iterate_join_handlers(group: Group) -> Iterator[JoinHandler]:
    """Yields the handler of each optimizer of `group`, and meanwhile keeps that optimizer alive."""
    for listener in list(group.join_listeners.values()):
        if isinstance(listener, JoinHandler) and (_optimizer := listener.get_optimizer()):
            yield listener


def _assign_gradient(parameter: Tensor, gradient: Tensor | None) -> None:
    """A dense gradient gets the parameter's strides, which fused optimizers expect."""
    is_dense = gradient is not None and not gradient.is_sparse
    parameter.grad = parameter.detach().clone().copy_(gradient) if is_dense else gradient  # type: ignore[arg-type]
