"""Makes the out-of-place collectives differentiable.

The backward pass of a collective is its adjoint, which is a collective too. It yields the gradient
of the sum of all ranks' losses, so averaging the gradients gives that of their mean.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .group import Group
from .operands import Operand, map_leaves

type TensorFunction = Callable[[Sequence[Tensor]], Sequence[Tensor]]
type Adjoint = Callable[[Tensor], Tensor]
"""Maps the gradient of one output to that of its input. A collective."""


def attach_gradients(
    result: Any,
    operand: Operand,
    group: Group,
    name: str,
    create_adjoint: Callable[[Tensor], Adjoint],
) -> Any:
    """Connects `result` to those leaves of `operand` that require a gradient.

    Args:
        result: What the collective `name` has just returned on `group`.
        operand: Its input.
        create_adjoint: Is given each such leaf.
    """
    outputs: list[Any] = []
    map_leaves(result, outputs.append, lambda *_: None)
    indices = [i for i, leaf in enumerate(operand.leaves) if getattr(leaf, "requires_grad", False)]
    inputs = [operand.leaves[index] for index in indices]
    adjoints = list(map(create_adjoint, inputs))
    # Without it, the backward passes of two calls with equal shapes could match each other.
    label = f"backward() through {name} (call {group.transport.call_count}, tensors {indices})"

    def run_backward(gradients: Sequence[Tensor]) -> list[Tensor]:
        group.run_collective(
            lambda transport: transport.barrier(label, None),
            lambda: f"{label}, which needs every rank's gradient unless x is detached,",
        )
        return [adjoint(gradient) for adjoint, gradient in zip(adjoints, gradients, strict=True)]

    # Detached, because autograd refuses in-place changes to a view that a Function has returned.
    detached = [outputs[index].detach() for index in indices]
    connected = apply_with_gradient(inputs, lambda _: detached, run_backward)
    for index, tensor in zip(indices, connected, strict=True):
        outputs[index] = tensor
    remaining = iter(outputs)
    return map_leaves(result, lambda _: next(remaining))


def apply_with_gradient(
    tensors: Sequence[Tensor], forward: TensorFunction, backward: TensorFunction
) -> list[Tensor]:
    """Returns `forward(tensors)`. `backward` maps the outputs' gradients to the inputs'."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return list(_CollectiveFunction.apply(forward, backward, *tensors))
    return list(forward(tensors))


class _CollectiveFunction(torch.autograd.Function):
    """An autograd function whose forward and backward computations are passed as arguments."""

    @staticmethod
    def forward(
        ctx: Any, forward: TensorFunction, backward: TensorFunction, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.compute_gradients = backward
        return tuple(forward(tensors))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.compute_gradients(gradients)
