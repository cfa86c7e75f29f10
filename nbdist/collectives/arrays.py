"""The collectives that move or allocate arrays. Like reductions, they try the fast path first."""

import math
import operator
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import psutil

from nbdist.core import Fault

from . import world as _world
from .group import Group
from .operands import Operand, describe_operand, format_dtype, require_rows
from .outputs import fill_output, validate_output
lazy from .autograd import attach_gradients


def broadcast(x: Any, root: int = 0, *, inplace: bool = False, group: Group | None = None) -> Any:
    """Copies the root's `x` to every rank.

    Args:
        x: As for `allreduce`. All ranks must pass the same dtypes and shapes.
        root: The world rank whose `x` is sent.
        inplace: Whether to write the result into `x`.
        group: The ranks that take part. The default is the world.

    Returns:
        The root's values, structured like `x`. With `inplace`, `x` itself.

    Example:
        model.load_state_dict(nbdist.broadcast(model.state_dict(), root=0))
    """
    group = group or _world.current_world or _world.get_world()
    try:
        result = group.fast_path.broadcast(x, root, inplace, "")
    except Fault as fault:
        raise group.diagnose_fault(fault, f"broadcast(root={root}) {describe_operand(x)}") from None
    return _broadcast_validated(x, root, inplace, group) if result is None else result


def _broadcast_validated(x: Any, root: int, inplace: bool, group: Group) -> Any:
    def describe_call() -> str:
        return f"broadcast(root={root}) {describe_operand(x)}"

    source, operand = group.validate_arguments(
        lambda: (group.validate_rank(root), Operand(x, bool(inplace))), describe_call
    )
    result = group.run_collective(
        lambda _: operand.call_transport(group, "broadcast", source, bool(inplace)), describe_call
    )
    if not operand.requires_grad:
        return result

    def sum_on_root(gradient: Any) -> Any:
        splits = [int(rank == source) for rank in group.ranks]
        return alltoall(gradient[None], splits, group=group).sum(0)

    return attach_gradients(result, operand, group, "broadcast", lambda _: sum_on_root)


def allgather(x: Any, *, out: Any = None, group: Group | None = None) -> Any:
    """Concatenates every rank's `x` along axis 0. Scalars are stacked.

    Args:
        x: As for `allreduce`. The length of axis 0 may differ between ranks.
        out: An array or tensor with the result's shape and dtype, which receives it.
        group: The ranks that take part. The default is the world.

    Returns:
        All ranks' rows in rank order, structured like `x`.

    Example:
        all_predictions = nbdist.allgather(predictions)
    """
    group = group or _world.current_world or _world.get_world()
    try:
        result = group.fast_path.allgather(x, "", out)
    except Fault as fault:
        raise group.diagnose_fault(fault, f"allgather {describe_operand(x)}") from None
    if result is None:
        result = _allgather_validated(x, out, group)
    return result if out is None else fill_output(out, result, x)


def _allgather_validated(x: Any, out: Any, group: Group) -> Any:
    def describe_call() -> str:
        return f"allgather {describe_operand(x)}"

    operand = group.validate_arguments(
        lambda: validate_output(Operand(x, False), x, out), describe_call
    )
    result = group.run_collective(
        lambda _: operand.call_transport(group, "allgather"), describe_call
    )
    if not operand.requires_grad:
        return result

    def sum_on_senders(shape: tuple[int, ...], gradient: Any) -> Any:
        row_counts = allgather(shape[0] if shape else 1, group=group).tolist()
        return alltoall(gradient, row_counts, group=group).reshape(group.size, *shape).sum(0)

    return attach_gradients(
        result, operand, group, "allgather", lambda leaf: partial(sum_on_senders, leaf.shape)
    )


def alltoall(
    x: Any, splits: Sequence[int] | None = None, *, out: Any = None, group: Group | None = None
) -> Any:
    """Splits `x` along axis 0, and sends one part to each rank.

    Args:
        x: As for `allreduce`, but each array must have at least one dimension.
        splits: The number of rows for each rank. By default, as `np.array_split` divides them.
        out: An array or tensor with the result's shape and dtype, which receives it.
        group: The ranks that take part. The default is the world.

    Returns:
        The rows that this rank received, in the order of their senders, structured like `x`.

    Example:
        senders = nbdist.alltoall(np.full(nbdist.size(), nbdist.rank()))  # [0, 1, ...]
    """
    group = group or _world.current_world or _world.get_world()
    try:
        result = group.fast_path.alltoall(x, splits, "", out)
    except Fault as fault:
        raise group.diagnose_fault(fault, f"alltoall {describe_operand(x)}") from None
    if result is None:
        result = _alltoall_validated(x, splits, out, group)
    return result if out is None else fill_output(out, result, x)


def _alltoall_validated(x: Any, splits: Sequence[int] | None, out: Any, group: Group) -> Any:
    def describe_call() -> str:
        return f"alltoall {describe_operand(x)}"

    def validate_splits() -> tuple[Operand, list[int] | None]:
        operand = validate_output(require_rows(Operand(x, False)), x, out)
        if splits is None:
            return operand, None
        row_counts = [operator.index(count) for count in splits]
        if len(row_counts) != group.size or min(row_counts) < 0:
            raise ValueError(
                f"splits must be {group.size} non-negative row counts, one per rank, "
                f"got {row_counts}"
            )
        for array in operand.arrays:
            if len(array) != sum(row_counts):
                raise ValueError(
                    f"splits add up to {sum(row_counts)}, but there are {len(array)} rows in x"
                )
        return operand, row_counts

    operand, row_counts = group.validate_arguments(validate_splits, describe_call)
    result = group.run_collective(
        lambda _: operand.call_transport(group, "alltoall", row_counts), describe_call
    )
    if not operand.requires_grad:
        return result

    def return_to_senders(row_count: int, gradient: Any) -> Any:
        sent_counts = row_counts or list(map(len, np.array_split(np.empty(row_count), group.size)))
        received_counts = alltoall(np.array(sent_counts), group=group).tolist()
        return alltoall(gradient, received_counts, group=group)

    return attach_gradients(
        result, operand, group, "alltoall", lambda leaf: partial(return_to_senders, len(leaf))
    )


def buffer(shape: int | Sequence[int], dtype: Any, *, group: Group | None = None) -> Any:
    """Allocates shared memory, which an in-place `allreduce` reduces without a copy. A collective.

    Args:
        shape: The shape of each rank's buffer. It must be equal on all ranks.
        dtype: A NumPy or torch dtype.
        group: The ranks that will reduce it. The default is the world.

    Returns:
        This rank's zero-filled buffer: a tensor for a torch dtype, and otherwise an array.

    Example:
        gradient = nbdist.buffer(1_000_000, np.float32)
        nbdist.allreduce(gradient, "mean", inplace=True)
    """
    group = group or _world.get_world()
    torch: Any = sys.modules.get("torch")
    is_torch = torch is not None and isinstance(dtype, torch.dtype)

    def validate_allocation() -> tuple[tuple[int, ...], Any, int]:
        dimensions = np.broadcast_shapes(shape)  # validates it, and converts it to a tuple
        empty = torch.empty(0, dtype=dtype) if is_torch else np.empty(0, dtype)
        Operand(empty, inplace=True)  # raises for a dtype that cannot be reduced
        nbytes = math.prod(dimensions) * empty.dtype.itemsize
        # Pages are allocated on first access, when running out of memory kills the process.
        if nbytes * group.local_size > psutil.virtual_memory().total:
            raise MemoryError(
                f"{group.local_size} buffers of {nbytes:,} bytes exceed this host's memory"
            )
        return dimensions, empty, nbytes

    dimensions, empty, nbytes = group.validate_arguments(validate_allocation)
    memory = group.allocate_arena(nbytes, f"buffer {format_dtype(empty.dtype)}{list(dimensions)}")
    if nbytes == 0:
        return empty.reshape(dimensions)
    return (torch.from_numpy(memory) if is_torch else memory).view(empty.dtype).reshape(dimensions)
