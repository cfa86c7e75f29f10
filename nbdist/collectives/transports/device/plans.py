"""Plans a collective on tensors: allocates its results, and returns the transfer that fills them.

Planning changes no input. So a rank that runs out of memory fails before any data has moved.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nbdist.compat.torch import copy_tensors, split_like_tensors

from ..base import TransferGuard
from .backend import DeviceBackend, reduce_tensors, view_as_bytes

BATCH_BYTES = 32 << 20
"""A smaller tensor shares a batch with others. So a batch of several has under twice this."""

type FlatTransfer = Callable[[DeviceBackend, Tensor, TransferGuard], None]


class Plan(NamedTuple):
    """A call's results, and the function that fills them."""

    results: list[Tensor]
    transfer: Callable[[DeviceBackend, TransferGuard], None]


def chain_plans(plans: Iterable[Plan]) -> Plan:
    steps = list(plans)

    def run_transfers(backend: DeviceBackend, guard: TransferGuard) -> None:
        for step in steps:
            step.transfer(backend, guard)

    return Plan([result for step in steps for result in step.results], run_transfers)


def plan_fused(tensors: list[Tensor], inplace: bool, transfer_flat: FlatTransfer) -> Plan:
    """Applies `transfer_flat` in place to batches of tensors, which share one staging buffer."""
    outputs = tensors if inplace else list(map(torch.empty_like, tensors))
    batches = list(_partition_tensors(tensors))
    # A batch is read before it is written, so only a later batch could read a result.
    sources = _copy_overlapping(tensors) if inplace and len(batches) > 1 else tensors
    staged_bytes = [
        0 if len(batch) == 1 and _is_flat(outputs[batch[0]]) else nbytes
        for batch, nbytes in batches
    ]
    staging = tensors[0].new_empty(max(staged_bytes, default=0), dtype=torch.uint8)

    def run_transfer(backend: DeviceBackend, guard: TransferGuard) -> None:
        for (batch, _), nbytes in zip(batches, staged_bytes, strict=True):
            inputs, targets = [sources[i] for i in batch], [outputs[i] for i in batch]
            if nbytes:
                flat = staging[:nbytes].view(targets[0].dtype)
                copy_tensors(views := split_like_tensors(flat, targets), inputs)
                transfer_flat(backend, flat, guard)
                _copy_results(targets, views)
            else:
                target = targets[0] if targets[0] is inputs[0] else targets[0].copy_(inputs[0])
                transfer_flat(backend, target.view(-1), guard)

    return Plan(outputs, run_transfer)


def _copy_results(targets: list[Tensor], results: list[Tensor]) -> None:
    if any(map(_has_lazy_sign, targets)):  # which the fused copy refuses
        for target, result in zip(targets, results, strict=True):
            target.copy_(result)
    else:
        copy_tensors(targets, results)


def _has_lazy_sign(tensor: Tensor) -> bool:
    return tensor.is_conj() or tensor.is_neg()


def _partition_tensors(tensors: list[Tensor]) -> Iterator[tuple[list[int], int]]:
    """Yields each batch's indices and bytes. It depends only on what the ranks have agreed on."""
    open_batches: dict[torch.dtype, tuple[list[int], int]] = {}
    for index, tensor in enumerate(tensors):
        if (nbytes := tensor.nbytes) >= BATCH_BYTES:
            yield [index], nbytes
        elif nbytes:
            indices, batch_bytes = open_batches.pop(tensor.dtype, ([], 0))
            indices.append(index)
            if (batch_bytes := batch_bytes + nbytes) >= BATCH_BYTES:
                yield indices, batch_bytes
            else:
                open_batches[tensor.dtype] = indices, batch_bytes
    yield from open_batches.values()


def _copy_overlapping(tensors: list[Tensor]) -> list[Tensor]:
    """Replaces each tensor that may share elements with another by a copy."""
    spans = sorted((*_get_address_range(t), index) for index, t in enumerate(tensors) if t.numel())
    overlapping, last_end, last_index = set[int](), 0, 0
    for start, end, index in spans:
        if start < last_end:
            overlapping |= {index, last_index}
        if end > last_end:
            last_end, last_index = end, index
    return [t.clone() if index in overlapping else t for index, t in enumerate(tensors)]


def _get_address_range(tensor: Tensor) -> tuple[int, int]:
    last_offset = math.sumprod(tensor.shape, tensor.stride()) - sum(tensor.stride())
    return tensor.data_ptr(), tensor.data_ptr() + (int(last_offset) + 1) * tensor.itemsize


def plan_allgather(tensor: Tensor, row_counts: list[int], rank: int, out: object) -> Plan:
    shape = sum(row_counts), *tensor.shape[1:]
    output = _select_output(tensor, shape, out)

    def run_transfer(backend: DeviceBackend, guard: TransferGuard) -> None:
        parts = output.view(shape).split(row_counts)
        parts[rank].copy_(tensor)
        backend.allgather([view_as_bytes(part.view(-1)) for part in parts], guard)

    return Plan([output], run_transfer)


def plan_alltoall(tensor: Tensor, row_counts: list[list[int]], rank: int, out: object) -> Plan:
    """Rank i sends `row_counts[i][j]` rows to rank j."""
    source, row_shape = view_as_bytes(_flatten_tensor(tensor)), tensor.shape[1:]
    output = _select_output(tensor, (sum(row[rank] for row in row_counts), *row_shape), out)
    byte_counts = (np.array(row_counts) * math.prod(row_shape) * tensor.itemsize).tolist()
    target = view_as_bytes(output.view(-1))
    return Plan(
        [output], lambda backend, guard: backend.alltoall(target, source, byte_counts, guard)
    )


def plan_reduce_scatter(tensor: Tensor, op: str, rank: int, size: int, out: object) -> Plan:
    row_counts = split_rows_evenly(tensor, size)
    [received], exchange_rows = plan_alltoall(tensor, [row_counts] * size, rank, None)
    shape = row_counts[rank], *tensor.shape[1:]
    output = _select_output(tensor, shape, out)

    def run_transfer(backend: DeviceBackend, guard: TransferGuard) -> None:
        exchange_rows(backend, guard)
        reduce_tensors(list(received.view(size, *shape)), op, output.view(shape))

    return Plan([output], run_transfer)


def split_rows_evenly(tensor: Tensor, size: int) -> list[int]:
    """The row count of each rank, as by `numpy.array_split`."""
    quotient, remainder = divmod(len(tensor), size)
    return [quotient + (rank < remainder) for rank in range(size)]


def _select_output(tensor: Tensor, shape: Sequence[int], out: object) -> Tensor:
    """`out` if it can hold a result of `shape` for the input `tensor`, or else a new tensor."""
    if (
        isinstance(out, Tensor)
        and (out.device, out.dtype, out.numel()) == (tensor.device, tensor.dtype, math.prod(shape))
        and _is_flat(out)
        and not _storages_overlap(out, tensor)
    ):
        return out
    return tensor.new_empty(shape)


def _storages_overlap(first: Tensor, second: Tensor) -> bool:
    """By address, since distinct storages can share memory, as after `torch.from_dlpack`."""
    storages = first.untyped_storage(), second.untyped_storage()
    return max(s.data_ptr() for s in storages) < min(s.data_ptr() + s.nbytes() for s in storages)


def _is_flat(tensor: Tensor) -> bool:
    """One element counts as contiguous whatever its stride, but cannot then be viewed as bytes."""
    is_plain = tensor.is_contiguous() and not _has_lazy_sign(tensor)
    return is_plain and tensor.view(-1).stride(0) == 1


def _flatten_tensor(tensor: Tensor) -> Tensor:
    return (tensor if _is_flat(tensor) else tensor.new_empty(tensor.shape).copy_(tensor)).view(-1)
