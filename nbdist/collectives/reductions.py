"""The collectives that combine values.

Each first passes its arguments unvalidated to the group's `fast_path`, which handles plain arrays.
Only arguments that it declines are validated and converted in Python.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

lazy import torch

from nbdist.core import Fault

from . import world as _world
from .arrays import allgather
from .executor import Handle
from .group import Group
from .operands import Operand, describe_operand, get_device, map_leaves, require_rows
from .operators import create_reduction_operand
from .outputs import fill_output, validate_output
lazy from .autograd import Adjoint, attach_gradients


def allreduce(x: Any, op: str = "sum", *, inplace: bool = False, group: Group | None = None) -> Any:
    """Combines `x` element-wise across the ranks. The result is bitwise equal on all of them.

    Args:
        x: An array, a tensor, a number, or any nesting of lists, tuples and dicts of those.
        op: "sum", "mean", "min", "max" or "prod".
        inplace: Whether to write the result into `x`.
        group: The ranks that take part. The default is the world.

    Returns:
        The result, structured like `x`. With `inplace`, `x` itself.

    Example:
        totals = nbdist.allreduce({"correct": correct_count, "samples": sample_count})
    """
    group = group or _world.current_world or _world.get_world()
    try:
        result = group.fast_path.allreduce(x, op, inplace, "")
        if result is not None:
            return result
    except Fault as fault:
        group.handle_fault(fault, _describe_reduction("allreduce", op, x), "allreduce")
    describe_call = partial(_describe_reduction, "allreduce", op, x)
    operand = group.validate_arguments(
        partial(create_reduction_operand, x, op, inplace, group.size), describe_call
    )
    result = allreduce_active_ranks(group, operand, op, bool(inplace), describe_call)
    if not operand.requires_grad:
        return result
    active = group.active_subgroup
    create_adjoint = partial(_create_adjoint, op, active, partial(allreduce, group=active))
    return attach_gradients(result, operand, active, "allreduce", create_adjoint)


def allreduce_async(
    x: Any, op: str = "sum", *, inplace: bool = False, group: Group | None = None
) -> Handle:
    """Starts an `allreduce` that runs on a background thread.

    Args:
        x: As for `allreduce`. Without `inplace`, it is copied before this function returns.
        op: "sum", "mean", "min", "max" or "prod".
        inplace: Whether to write the result into `x`. Do not use `x` until the handle is done.
        group: The ranks that take part. The default is the world.

    Returns:
        A handle, whose `wait()` returns the result and whose `done()` polls for it.

    Example:
        handle = nbdist.allreduce_async(gradient, "mean")
        batch = load_next_batch()
        mean_gradient = handle.wait()
    """
    group = group or _world.get_world()
    describe_call = partial(_describe_reduction, "allreduce", op, x)
    operand = group.validate_arguments(
        partial(create_reduction_operand, x, op, inplace, group.size), describe_call
    )
    if operand.requires_grad:  # a new thread has gradients enabled, so autograd records the call
        copies = group.validate_arguments(lambda: map_leaves(x, _copy_leaf))
        reduce_copies = partial(allreduce, copies, op, group=group)
        return group.submit_call(reduce_copies, operand.device, "allreduce", operand.arrays)
    if not inplace:
        operand.arrays = group.validate_arguments(
            lambda: [a.clone() if get_device(a) else a.copy("K") for a in operand.arrays]
        )
    reduce_arrays = partial(allreduce_active_ranks, group, operand, op, True, describe_call)
    return group.submit_call(reduce_arrays, operand.device, "allreduce", operand.arrays)


def allreduce_active_ranks(
    group: Group,
    operand: Operand,
    op: str,
    inplace: bool,
    describe_call: Callable[[], str],
    label: str = "",
) -> Any:
    """Runs an allreduce, and retries it without any ranks that turn out to be in `join`."""
    group.wait_for_pending_calls()
    while True:
        active = group.active_subgroup
        try:
            return operand.call_transport(active, "allreduce", op, inplace, label=label)
        except Fault as fault:
            active.handle_fault(fault, describe_call(), "allreduce")


def reduce_scatter(x: Any, op: str = "sum", *, out: Any = None, group: Group | None = None) -> Any:
    """Like `allreduce`, but splits the result along axis 0 and gives each rank one part.

    Args:
        x: As for `allreduce`, but each array must have at least one dimension.
        op: "sum", "mean", "min", "max" or "prod".
        out: An array or tensor with the result's shape and dtype, which receives it.
        group: The ranks that take part. The default is the world.

    Returns:
        This rank's rows of the reduction, as `np.array_split` divides them.

    Example:
        row = nbdist.reduce_scatter(np.ones((nbdist.size(), 3)))  # shape (1, 3)
    """
    group = group or _world.current_world or _world.get_world()
    try:
        result = group.fast_path.reduce_scatter(x, op, "", out)
    except Fault as fault:
        raise group.diagnose_fault(fault, _describe_reduction("reduce_scatter", op, x)) from None
    if result is None:
        result = _reduce_scatter_validated(x, op, out, group)
    return result if out is None else fill_output(out, result, x)


def _reduce_scatter_validated(x: Any, op: str, out: Any, group: Group) -> Any:
    describe_call = partial(_describe_reduction, "reduce_scatter", op, x)

    def validate_operand() -> Operand:
        operand = require_rows(create_reduction_operand(x, op, False, group.size))
        return validate_output(operand, x, out)

    operand = group.validate_arguments(validate_operand, describe_call)
    result = group.run_collective(
        lambda _: operand.call_transport(group, "reduce_scatter", op), describe_call
    )
    if not operand.requires_grad:
        return result
    create_adjoint = partial(_create_adjoint, op, group, partial(allgather, group=group))
    return attach_gradients(result, operand, group, "reduce_scatter", create_adjoint)


def _create_adjoint(op: str, group: Group, collect_gradient: Adjoint, leaf: Any) -> Adjoint:
    """`collect_gradient` gives the gradient of the whole reduction, from each rank's part."""
    if op in ("sum", "mean"):
        divisor = group.size if op == "mean" else 1
        return lambda gradient: collect_gradient(gradient / divisor)
    x = leaf.clone()  # the caller may modify `leaf` before the backward pass
    return lambda gradient: collect_gradient(gradient) * _compute_derivative(x, op, group)


def _compute_derivative(x: Any, op: str, group: Group) -> Any:
    """Returns the derivative of a nonlinear reduction by this rank's `x`. A collective."""
    if op == "prod":
        factors = allgather(x[None], group=group)
        return torch.cat([factors[: group.rank], factors[group.rank + 1 :]]).prod(0).conj()
    is_extremum = (x == allreduce(x.detach(), op, group=group)).to(x.dtype)
    return is_extremum / allreduce(is_extremum, group=group)  # ties share, as in `torch.amax`


def _copy_leaf(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, torch.Tensor) else copy.copy(leaf)


def _describe_reduction(name: str, op: str, x: Any) -> str:
    return f"{name}({op}) {describe_operand(x)}"
