"""Horovod's `DistributedOptimizer` and state broadcasts, implemented on those of `nbdist.torch`."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from nbdist import torch as nbdist_torch
from nbdist.errors import MismatchError
from nbdist.torch.recovery.copies import update_copies
from nbdist.torch.recovery.plain import OptimizerReplica
from nbdist.torch.state import list_parameters
from nbdist.torch.transfer.replicated import RESTORE_CALLBACK_ATTRIBUTE

from .compression import Compression
from .matching import HorovodInternalError
from .reductions import Adasum, Average, Sum, grouped_allreduce
from .state import ProcessSet, global_process_set, init
from .synchronization import barrier

__all__ = ["DistributedOptimizer", "broadcast_optimizer_state", "broadcast_parameters"]

type NamedTensors = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]


@contextmanager
def _guard_native_collectives() -> Iterator[None]:
    """Ensures that no rank is in `join`, and converts a mismatch to Horovod's error type."""
    barrier()
    try:
        yield
    except MismatchError as error:
        raise HorovodInternalError(str(error)) from None


def broadcast_parameters(params: NamedTensors, root_rank: int) -> None:
    """Overwrites every rank's tensors with those of `root_rank`, in place.

    Args:
        params: A `state_dict()` or `named_parameters()`. Values other than tensors are skipped.
        root_rank: The rank whose values are sent.

    Example:
        >>> hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    """
    tensors = {name: value for name, value in dict(params).items() if isinstance(value, Tensor)}
    group = global_process_set.group
    with _guard_native_collectives(), update_copies(tensors, root_rank, group):
        nbdist_torch.broadcast_parameters(tensors, root_rank, group=group)


def broadcast_optimizer_state(optimizer: Optimizer, root_rank: int, model: Any = None) -> None:
    """Overwrites every rank's optimizer state and hyperparameters with those of `root_rank`.

    Args:
        optimizer: A plain or wrapped optimizer, which is modified in place.
        root_rank: The rank whose state is sent.
        model: Ignored.

    Example:
        >>> hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    """
    with _guard_native_collectives():
        nbdist_torch.broadcast_optimizer_state(optimizer, root_rank, group=global_process_set.group)


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Wraps `optimizer` so that gradients are reduced across ranks. It broadcasts no state.

    Args:
        optimizer: The optimizer to wrap.
        named_parameters: If given, it must name each of the optimizer's parameters uniquely.
        compression: `Compression.none` or `Compression.fp16`.
        backward_passes_per_step: How many passes are accumulated locally before the reduction.
        op: `Average`, `Sum` or `Adasum`.
        gradient_predivide_factor: Has no effect: it cancels out, as sums are in float32 or wider.
        num_groups: Ignored, since it only tunes Horovod's tensor fusion.
        groups: Ignored likewise.
        sparse_as_dense: Whether to convert sparse gradients to dense ones.
        process_set: The ranks that train together.

    Returns:
        An optimizer that also has `synchronize`, `skip_synchronize` and
        `set_backward_passes_per_step`.

    Example:
        >>> optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    """
    if named_parameters is not None:
        _validate_parameter_names(optimizer, list(named_parameters))
    if gradient_predivide_factor != 1 and op != Average:
        raise ValueError(
            f"gradient_predivide_factor={gradient_predivide_factor} requires op=Average"
        )
    if op not in (Average, Sum, Adasum):
        raise ValueError(f"op must be Average, Sum or Adasum, got {op!r}")
    if op == Adasum:
        ranks = None if process_set is global_process_set else process_set.ranks
        setattr(optimizer, RESTORE_CALLBACK_ATTRIBUTE, partial(_restore_adasum, compression, ranks))
        if process_set.group.rank >= 0:
            _register_adasum_hooks(optimizer, compression, process_set)
        return _add_stub_methods(optimizer)
    if process_set.group.rank < 0:
        setattr(optimizer, RESTORE_CALLBACK_ATTRIBUTE, _add_stub_methods)
        return _add_stub_methods(optimizer)
    if compression not in (Compression.none, Compression.fp16):
        raise ValueError(
            f"compression must be Compression.none or Compression.fp16, got {compression!r}"
        )
    wrapper = _HorovodOptimizer(
        optimizer,
        compression="fp16" if compression is Compression.fp16 else None,
        backward_passes_per_step=backward_passes_per_step,
        group=process_set.group,
    )
    wrapper._horovod_state = _HorovodState(op == Sum, sparse_as_dense)
    return wrapper


@dataclass
class _HorovodState:
    """The options and state that `_HorovodOptimizer` has in addition to its base class."""

    is_sum: bool
    sparse_as_dense: bool
    converted_gradients: object = None
    """The `averaged_gradients` list to which the two options were last applied."""
    is_in_skip_synchronize: bool = False


class _HorovodOptimizer(nbdist_torch.DistributedOptimizer):
    """Converts averaged gradients to what Horovod would give, and adds Horovod's methods."""

    _broadcasts_initial_state = False  # the script's broadcast follows, perhaps from another root
    _horovod_state: _HorovodState

    def _reduce_for_restart(self) -> tuple[Any, ...]:
        state = _HorovodState(self._horovod_state.is_sum, self._horovod_state.sparse_as_dense)
        return *super()._reduce_for_restart(), state, None, None, _set_horovod_state

    def synchronize(self) -> None:
        """Completes the reduction of the gradients, for example before they are clipped."""
        super().synchronize()
        state, averager = self._horovod_state, self._replica.averager
        gradients = averager.averaged_gradients
        if state.converted_gradients is gradients:
            return
        state.converted_gradients = gradients
        # nbdist divides by the number of ranks that contributed, and Horovod by that of all.
        factor = averager.contributor_count / (1 if state.is_sum else averager.group.size)
        if factor == 1 and not state.sparse_as_dense:
            return
        for index, parameter in enumerate(averager.reducer.parameters):
            if parameter.grad is not None and gradients:
                parameter.grad.mul_(factor)
                if state.sparse_as_dense and parameter.grad.is_sparse:
                    gradients[index] = parameter.grad = parameter.grad.to_dense()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the weights with the reduced gradients. Returns the loss from `closure`."""
        state, gradients = self._horovod_state, self._replica.averager.averaged_gradients
        is_synchronized = gradients and state.converted_gradients is gradients
        if is_synchronized and not state.is_in_skip_synchronize:
            warnings.warn(
                "optimizer.step() called without optimizer.skip_synchronize() context "
                "after optimizer.synchronize()",
                stacklevel=2,
            )
        loss = super().step(closure)
        state.converted_gradients = None  # or the buckets would treat them as kept by the user
        return loss

    @contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Suppresses Horovod's warning about a `step()` after an explicit `synchronize()`."""
        self._horovod_state.is_in_skip_synchronize = True
        try:
            yield
        finally:
            self._horovod_state.is_in_skip_synchronize = False

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Sets how many backward `passes` are accumulated locally before each reduction."""
        averager = self._replica.averager
        averager.options = replace(averager.options, backward_passes_per_step=passes)


def _set_horovod_state(wrapper: _HorovodOptimizer, state: _HorovodState) -> None:
    wrapper._horovod_state = state


def _restore_adasum(compression: Any, ranks: list[int] | None, optimizer: Optimizer) -> None:
    """Wraps `optimizer` again after a restart. `ranks` is None for the global process set."""
    process_set = global_process_set if ranks is None else ProcessSet(ranks)
    init(process_sets=[] if ranks is None else [process_set])
    DistributedOptimizer(optimizer, compression=compression, op=Adasum, process_set=process_set)


def _register_adasum_hooks(optimizer: Any, compression: Any, process_set: ProcessSet) -> None:
    """Lets each rank step on its local gradients, and then combines the weight deltas."""
    saved_weights: dict[Tensor, Tensor] = {}

    def save_weights(*_: object) -> None:
        trainable = (p for p in list_parameters(optimizer) if p.requires_grad)
        saved_weights.update({parameter: parameter.detach().clone() for parameter in trainable})

    @torch.no_grad()
    def combine_deltas(*_: object) -> None:
        deltas = [parameter - saved for parameter, saved in saved_weights.items()]
        combined_deltas = grouped_allreduce(
            deltas, compression=compression, op=Adasum, process_set=process_set
        )
        for (parameter, saved), delta in zip(saved_weights.items(), combined_deltas, strict=True):
            parameter.copy_(saved + delta)
        saved_weights.clear()

    for hook in getattr(optimizer, "_adasum_hooks", ()):  # from an earlier run of the cell
        hook.remove()
    optimizer._adasum_replica = OptimizerReplica(optimizer, process_set.group.ranks)
    optimizer._adasum_hooks = (
        optimizer.register_step_pre_hook(save_weights),
        optimizer.register_step_post_hook(combine_deltas),
    )


def _add_stub_methods(optimizer: Any) -> Any:
    """Adds Horovod's methods as no-ops to an optimizer that reduces no gradients."""
    optimizer.synchronize = optimizer.set_backward_passes_per_step = lambda *_: None
    optimizer.skip_synchronize = nullcontext
    return optimizer


def _validate_parameter_names(optimizer: Optimizer, named_parameters: list[Any]) -> None:
    if not all(isinstance(entry, tuple) for entry in named_parameters):
        raise ValueError(
            "named_parameters must be (name, parameter) tuples, as from model.named_parameters()"
        )
    name_counts = Counter(name for name, _ in named_parameters)
    if duplicate_names := [name for name, count in name_counts.items() if count > 1]:
        raise ValueError(f"named_parameters must have unique names, but repeats {duplicate_names}")
    named_ids = {id(parameter) for _, parameter in named_parameters}
    if unnamed_ids := set(map(id, list_parameters(optimizer))) - named_ids:
        raise ValueError(f"named_parameters lacks {len(unnamed_ids)} of the optimizer's parameters")
