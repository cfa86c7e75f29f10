"""torch's private names outside torch.distributed: autograd, AMP, optimizers and the compiler.

Those on a training step's path are bound directly, since a wrapper would add a Python call.
"""

import sys
from collections.abc import Callable, Iterable, Sized
from functools import partial
from operator import attrgetter

import torch
from torch._compile import _disable_dynamo
from torch.amp.grad_scaler import GradScaler
from torch.nn.modules.batchnorm import _BatchNorm

disable_dynamo = _disable_dynamo
"""Like `torch.compiler.disable`, which imports dynamo at once and so takes seconds."""

copy_tensors = torch._foreach_copy_
"""Copies each source into its target in one call. torch has no public fused copy."""

split_like_tensors: Callable[[torch.Tensor, list[torch.Tensor]], list[torch.Tensor]] = (
    torch._C._nn.unflatten_dense_tensors
)
"""Returns consecutive views of a flat tensor, with the shapes of the others, in one call."""

BatchNormBase = _BatchNorm
"""The only common base of torch's batch norms. Its `forward` calls `_check_input_dim`."""

get_current_autograd_node: Callable[[], torch.autograd.graph.Node | None] = (
    torch._C._current_autograd_node
)
"""The node that this thread is evaluating, if any.

In a `queue_callback` callback, a node means that the pass that just ended was nested in another,
as with a reentrant checkpoint. No public API tells nested passes from outermost ones.
"""

get_post_accumulate_grad_hooks: Callable[[torch.Tensor], Sized | None] = attrgetter(
    "_post_accumulate_grad_hooks"
)
"""A tensor's hooks, or None if it never had any. torch can register them but not list them."""

get_tensor_version: Callable[[torch.Tensor], int] = attrgetter("_version")
"""Rises with each in-place operation. No public API tells whether a tensor was modified."""

is_tensor_view: Callable[[torch.Tensor], bool] = torch.Tensor._is_view
"""False for the result of `detach`, although that shares memory. It has no public name."""

get_tensor_reference_count: Callable[[torch.Tensor], int] = sys.getrefcount
"""Rises while a caller keeps the tensor that `parameter.grad` returned.

It relies on torch returning the same Python object that was assigned to `.grad`. A weak reference
could tell the same only if the tensor were dropped and recreated in every step. Only counts from
identical expressions are comparable, since the interpreter may or may not count the argument.
"""


def create_storage_use_counter(tensor: torch.Tensor) -> Callable[[], int]:
    """Returns a function whose result rises with each tensor or array on `tensor`'s storage.

    It is valid while that storage is alive. No public API tells whether a tensor has aliases.
    """
    return partial(torch._C._storage_Use_Count, tensor.untyped_storage()._cdata)


def count_storage_uses(tensors: Iterable[torch.Tensor]) -> list[int]:
    """Returns 1 for each strided tensor that has no alias, without creating storage objects."""
    get_address = torch._C._storage_address  # type: ignore[attr-defined]
    return list(map(torch._C._storage_Use_Count, map(get_address, tensors)))


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """torch can register an optimizer's hooks but not list them."""
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


class GradScalerHookMixin:
    """Notifies an optimizer wrapper when `GradScaler.step` begins.

    `GradScaler` has no hooks, and never calls an optimizer whose step it skips. It does read
    `_step_supports_amp_scaling` before it checks for an overflow, so the scaler is taken from the
    reader's frame. The alternative is to patch `GradScaler.step` for every optimizer.
    """

    optimizer: torch.optim.Optimizer

    @property
    def _step_supports_amp_scaling(self) -> bool:
        caller = sys._getframe(1).f_locals.get("self")
        return self._prepare_scaled_step(
            caller if isinstance(caller, GradScaler) else None,
            getattr(self.optimizer, "_step_supports_amp_scaling", False),
        )

    def _prepare_scaled_step(self, scaler: GradScaler | None, is_fused: bool) -> bool:
        """Returns whether `step` unscales gradients and skips an overflow by itself.

        Args:
            scaler: The scaler whose step begins, or None if other code reads the attribute.
            is_fused: Whether the step of the wrapped `optimizer` does so.
        """
        raise NotImplementedError


def mark_scaler_overflow(scaler: GradScaler, optimizer_id: int) -> None:
    """Overrides the result of an earlier `unscale_`, which `step` does not check again."""
    for found_inf in scaler._per_optimizer_states[optimizer_id]["found_inf_per_device"].values():
        found_inf.fill_(1)


def discard_scaler_step(scaler: GradScaler, optimizer_id: int) -> None:
    """Undoes the record of an `unscale_` or `step`. The public `update` would change the scale."""
    scaler._per_optimizer_states.pop(optimizer_id, None)
