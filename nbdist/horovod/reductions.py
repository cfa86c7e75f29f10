"""Horovod's reduction operators, and its allreduce in all its variants."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nbdist.collectives.autograd import apply_with_gradient
from nbdist.collectives.group import Group
from nbdist.collectives.operands import describe_without_device_index, unwrap_tensor
from nbdist.torch.sparse import sum_sparse

from .adasum import reduce_adasum
from .compression import Compression, has_overflowed
from .matching import CallSignature, Request
from .state import ProcessSet, global_process_set
from .tensors import clone_tensors, require_tensors, scale_in_place

__all__ = [
    *["Average", "Sum", "Adasum", "Min", "Max", "Product", "sparse_allreduce_async"],
    *["allreduce", "allreduce_", "allreduce_async", "allreduce_async_"],
    *["grouped_allreduce", "grouped_allreduce_"],
    *["grouped_allreduce_async", "grouped_allreduce_async_"],
]


class Op(enum.IntEnum):
    """Horovod's reduction operators, which are the values for an `op` parameter."""

    Average, Sum, Adasum, Min, Max, Product = range(6)


Average, Sum, Adasum, Min, Max, Product = Op
_TRANSPORT_OPS = {Average: "sum", Sum: "sum", Min: "min", Max: "max", Product: "prod", Adasum: ""}


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Reduces a tensor over the ranks. Gradients are reduced in the same way.

    Args:
        tensor: The input, which is not modified. Its shape and dtype are equal on all ranks.
        average: The deprecated form of `op`: True for `Average`, False for `Sum`.
        name: Matches the call across ranks. Unnamed calls are matched in order.
        compression: Converts the tensor for the transfer, for example `Compression.fp16`.
        op: `Average` (the default), `Sum`, `Min`, `Max`, `Product` or `Adasum`. An average of
            integers is truncated toward zero.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.
        process_set: The participating ranks.

    Returns:
        A new tensor with the shape and dtype of `tensor`.

    Example:
        >>> mean_loss = hvd.allreduce(loss)
    """
    return grouped_allreduce(
        [tensor], average, name, compression, op, prescale_factor, postscale_factor, process_set
    )[0]


def allreduce_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Reduces `tensor` over the ranks in place, and returns it. See `allreduce` for arguments.

    Example:
        >>> hvd.allreduce_(counts, op=hvd.Sum)
    """
    op, factors = _resolve_op(average, op), (prescale_factor, postscale_factor)
    return _reduce_in_place([tensor], name, op, factors, process_set)


def allreduce_async(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Starts an `allreduce` of a copy of `tensor`. Returns a handle for `synchronize`.

    Example:
        >>> handle = hvd.allreduce_async(loss, name="loss")
    """
    op, factors = _resolve_op(average, op), (prescale_factor, postscale_factor)
    return _reduce_in_place(clone_tensors([tensor]), name, op, factors, process_set, is_async=True)


def allreduce_async_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Starts an in-place `allreduce`. Do not use `tensor` until `synchronize(handle)` returns.

    Example:
        >>> handle = hvd.allreduce_async_(weight.grad, name="weight")
    """
    op, factors = _resolve_op(average, op), (prescale_factor, postscale_factor)
    return _reduce_in_place([tensor], name, op, factors, process_set, is_async=True)


def grouped_allreduce(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    """`allreduce` of each of `tensors` in one call. Returns a list of the results.

    Example:
        >>> loss, accuracy = hvd.grouped_allreduce([loss, accuracy])
    """
    resolved_op, factors = _resolve_op(average, op), (prescale_factor, postscale_factor)

    def reduce_copies(inputs: Sequence[Tensor], name: str | None = name) -> Any:
        copies = clone_tensors(inputs)
        return _reduce_in_place(copies, name, resolved_op, factors, process_set, is_grouped=True)

    def reduce_gradients(gradients: Sequence[Tensor]) -> Any:
        return reduce_copies(gradients, name=None)

    require_tensors(tensors)
    if compression is not Compression.none:
        compressed, contexts = zip(*map(compression.compress, tensors), strict=True)
        outputs = apply_with_gradient(compressed, reduce_copies, reduce_gradients)
        if not has_overflowed(outputs, compression):  # equal on all ranks
            return list(map(compression.decompress, outputs, contexts))
    return apply_with_gradient(tensors, reduce_copies, reduce_gradients)


def grouped_allreduce_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """`allreduce_` of each of `tensors` in one call. Returns a list of `tensors`."""
    op, factors = _resolve_op(average, op), (prescale_factor, postscale_factor)
    return _reduce_in_place(list(tensors), name, op, factors, process_set, is_grouped=True)


def grouped_allreduce_async(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """`allreduce_async` of each of `tensors` in one call. Returns one handle, for a list."""
    op, factors = _resolve_op(average, op), (prescale_factor, postscale_factor)
    return _reduce_in_place(
        clone_tensors(tensors), name, op, factors, process_set, is_grouped=True, is_async=True
    )


def grouped_allreduce_async_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """`allreduce_async_` of each of `tensors` in one call. Returns one handle, for a list."""
    op, factors = _resolve_op(average, op), (prescale_factor, postscale_factor)
    return _reduce_in_place(
        list(tensors), name, op, factors, process_set, is_grouped=True, is_async=True
    )


def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], Any]:
    """Starts an allreduce of a sparse tensor.

    Args:
        tensor: A sparse COO tensor, which is not modified.
        op: `Average` or `Sum`.
        name, process_set: As in `allreduce`.

    Returns:
        A function that waits for the call and returns the sparse result.

    Example:
        >>> mean = hvd.sparse_allreduce_async(embedding.weight.grad, "embedding", hvd.Average)()
    """
    if op not in (Sum, Average):
        raise ValueError(f"op must be Sum or Average for a sparse tensor, got {op!r}")
    [copy] = clone_tensors([tensor])
    signature = CallSignature(f"{Op(op).name} of sparse {describe_without_device_index(tensor)}")

    def execute(group: Group) -> Tensor:
        total = sum_sparse(copy, group)
        return total / group.size if op == Average else total

    request = Request("sparse_allreduce", name, signature, execute, [copy])
    return process_set.matcher.submit_request(request).wait


def _reduce_in_place(
    tensors: list[Tensor],
    name: str | None,
    op: Op,
    factors: tuple[float, float],
    process_set: ProcessSet,
    is_grouped: bool = False,
    is_async: bool = False,
) -> Any:
    """Returns `tensors` if `is_grouped` and else its only item, through a handle if `is_async`."""
    matcher, (prescale_factor, postscale_factor) = process_set.matcher, factors
    rank_count = matcher.group.size
    require_tensors(tensors)
    # The transport's mean of integers is a float, so integers are summed and then divided here.
    if op == Average and all(t.is_floating_point() or t.is_complex() for t in tensors):
        transport_op, divisor = "mean", 1
    else:
        transport_op, divisor = _TRANSPORT_OPS[op], rank_count if op == Average else 1
    _check_op_supported(tensors, op, rank_count)
    arrays = [unwrap_tensor(tensor, inplace=True) for tensor in tensors]
    scale_in_place(tensors, prescale_factor)

    def finish_reduction(group: Group) -> Any:
        if op == Adasum:
            reduce_adasum(tensors, group)
        scale_in_place(tensors, postscale_factor, divisor)
        return tensors if is_grouped else tensors[0]

    is_fast_path = not is_async and op != Adasum and matcher.is_idle()
    if is_fast_path and matcher.try_fast_allreduce(arrays, transport_op, f"{name} {op} {factors}"):
        return finish_reduction(matcher.group)
    scaling = "" if factors == (1, 1) else f" scaled by {factors}"
    description = f"{op.name} of {describe_without_device_index(tensors)}{scaling}"
    layout = tuple((array.shape, array.dtype) for array in arrays)
    signature = CallSignature(description, transport_op, layout)
    request = Request("allreduce", name, signature, finish_reduction, tensors, arrays)
    call = matcher.submit_request(request, is_round_started=is_fast_path)
    return call if is_async else call.wait()


def _resolve_op(average: bool | None, op: int | None) -> Op:
    if op is None:
        return Average if average is None or average else Sum
    if average is not None:
        raise ValueError(f"op supersedes average; pass only one, got {op=} and {average=}")
    return Op(op)


def _check_op_supported(tensors: Sequence[Tensor], op: Op, rank_count: int) -> None:
    for tensor in tensors:
        if (
            tensor.dtype is torch.bool
            or (tensor.is_complex() and op not in (Sum, Average))
            or (op == Adasum and not tensor.is_floating_point())
        ):
            raise ValueError(f"op={op.name} does not support dtype {tensor.dtype}")
    if op == Adasum and rank_count.bit_count() != 1:
        raise ValueError(f"op=Adasum requires a power of two as the rank count, got {rank_count}")
