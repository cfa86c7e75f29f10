"""Horovod's collectives that split a tensor's rows among the ranks: alltoall and reducescatter."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbdist import collectives
from nbdist.collectives.autograd import apply_with_gradient
from nbdist.collectives.group import Group
from nbdist.collectives.operands import describe_without_device_index

from .compression import Compression, has_overflowed
from .gather import grouped_allgather
from .matching import CallHandle, CallSignature, Request
from .reductions import Average, Max, Op, Sum, allreduce
from .state import ProcessSet, global_process_set
from .tensors import clone_tensors, require_tensors, scale_in_place, validate_rows

__all__ = [
    *["alltoall", "alltoall_async", "reducescatter", "reducescatter_async"],
    *["grouped_reducescatter", "grouped_reducescatter_async"],
]


def alltoall(
    tensor: Tensor,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends a block of rows to each rank. Gradients are sent back to the rows' senders.

    Args:
        tensor: The input, with ndim >= 1.
        splits: The number of rows for each rank, as a list or an int32 tensor. By default the
            rows are divided evenly.
        name: Matches the call across ranks. Unnamed calls are matched in order.
        process_set: The participating ranks.

    Returns:
        The received rows in rank order, or `(rows, received_splits)` if `splits` is given.

    Example:
        >>> senders = hvd.alltoall(torch.full([hvd.size()], hvd.rank()))  # [0, 1, ...]
    """
    received_splits = None

    def run_forward(inputs: Sequence[Tensor]) -> list[Tensor]:
        nonlocal received_splits
        request = _build_alltoall_request(inputs[0], splits, name, process_set.group.size)
        output, received_splits = process_set.matcher.run_request(request)
        return [output]

    def run_backward(gradients: Sequence[Tensor]) -> list[Tensor]:
        return [alltoall(gradients[0], received_splits, None, process_set)[0]]

    [output] = apply_with_gradient(require_tensors([tensor]), run_forward, run_backward)
    return output if splits is None else (output, received_splits)


def alltoall_async(
    tensor: Tensor,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> CallHandle:
    """Starts an `alltoall` of a copy of `tensor`. Returns a handle for `synchronize`."""
    [copy] = clone_tensors([tensor])
    request = _build_alltoall_request(
        copy, splits, name, process_set.group.size, returns_splits=splits is not None
    )
    return process_set.matcher.submit_request(request)


def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """Reduces a tensor over the ranks, and splits the result's rows among them. Differentiable.

    Args:
        tensor: The input, with ndim >= 1. Its shape and dtype are equal on all ranks.
        op: `Average` or `Sum`.
        name, compression, process_set, prescale_factor, postscale_factor: As in `allreduce`.

    Returns:
        This rank's rows. Of n ranks, the first `len(tensor) % n` get one more row than the rest.

    Example:
        >>> row = hvd.reducescatter(torch.ones(hvd.size(), 3), op=hvd.Sum)  # shape (1, 3)
    """
    return grouped_reducescatter(
        [tensor], name, compression, op, process_set, prescale_factor, postscale_factor
    )[0]


def reducescatter_async(
    tensor: Tensor,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> CallHandle:
    """Starts a `reducescatter` of a copy of `tensor`. Returns a handle for `synchronize`."""
    factors = prescale_factor, postscale_factor
    return process_set.matcher.submit_request(
        _build_reducescatter_request(clone_tensors([tensor]), name, op, factors, is_grouped=False)
    )


def grouped_reducescatter(
    tensors: Sequence[Tensor],
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    """`reducescatter` of each of `tensors` in one call. Returns a list of the results."""

    def run_forward(inputs: Sequence[Tensor]) -> Any:
        factors = prescale_factor, postscale_factor
        inputs = inputs if prescale_factor == 1 else clone_tensors(inputs)
        matcher = process_set.matcher
        return matcher.run_request(_build_reducescatter_request(inputs, name, op, factors))

    def run_backward(gradients: Sequence[Tensor]) -> list[Tensor]:
        factor = prescale_factor * postscale_factor * (process_set.group.size if op == Sum else 1)
        return grouped_allgather([gradient * factor for gradient in gradients], None, process_set)

    compressed, contexts = zip(*map(compression.compress, require_tensors(tensors)), strict=True)
    outputs = apply_with_gradient(compressed, run_forward, run_backward)
    if compression is Compression.fp16:  # each rank sees only the overflows in its own rows
        overflow_flag = torch.tensor(int(has_overflowed(outputs, compression)))
        if allreduce(overflow_flag, op=Max, process_set=process_set):
            return apply_with_gradient(tensors, run_forward, run_backward)
    return list(map(compression.decompress, outputs, contexts))


def grouped_reducescatter_async(
    tensors: Sequence[Tensor],
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> CallHandle:
    """`reducescatter_async` of each of `tensors` in one call. Returns one handle, for a list."""
    factors = prescale_factor, postscale_factor
    return process_set.matcher.submit_request(
        _build_reducescatter_request(clone_tensors(tensors), name, op, factors)
    )


def _build_alltoall_request(
    tensor: Tensor, splits: Any, name: str | None, rank_count: int, returns_splits: bool = True
) -> Request:
    signature = CallSignature(validate_rows([tensor]))
    if isinstance(splits, Tensor) and splits.dtype is not torch.int32:
        raise ValueError(f"splits must have dtype int32, got {splits.dtype}")
    if splits is None:
        row_counts = [len(tensor) // rank_count] * rank_count
    else:
        row_counts = [int(count) for count in splits]
    if len(row_counts) != rank_count or min(row_counts) < 0 or sum(row_counts) != len(tensor):
        raise ValueError(
            f"splits must be {rank_count} non-negative counts that sum to the tensor's "
            f"{len(tensor)} rows, got {row_counts}"
        )

    def execute(group: Group) -> Any:
        received_splits = collectives.alltoall(np.array(row_counts, np.int32), group=group)
        output = collectives.alltoall(tensor, row_counts, group=group)
        return (output, torch.from_numpy(received_splits)) if returns_splits else output

    return Request("alltoall", name, signature, execute, [tensor])


def _build_reducescatter_request(
    tensors: Sequence[Tensor],
    name: str | None,
    op: int,
    factors: tuple[float, float],
    is_grouped: bool = True,
) -> Request:
    """Applies the prescale factor to `tensors` in place."""
    if op not in (Sum, Average):
        raise ValueError(f"op must be Sum or Average for reducescatter, got {op!r}")
    inputs, (prescale_factor, postscale_factor) = list(tensors), factors
    validate_rows(inputs)
    scale_in_place(inputs, prescale_factor)

    def execute(group: Group) -> Any:
        outputs = collectives.reduce_scatter(inputs, group=group)
        scale_in_place(outputs, postscale_factor, group.size if op == Average else 1)
        return outputs if is_grouped else outputs[0]

    description = f"{Op(op).name} of {describe_without_device_index(inputs)} scaled by {factors}"
    return Request("reducescatter", name, CallSignature(description), execute, inputs)
