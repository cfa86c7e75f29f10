"""torch.distributed's collectives, implemented on a group's transports.

The tensors are validated views that autograd does not track, and `root` is a group rank. Unlike
nbdist's own collectives, these fill outputs that the caller has allocated, so the ranks must also
agree on the outputs' sizes.
"""

import functools
from collections.abc import Sequence
from operator import methodcaller
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbdist.collectives.group import Group
from nbdist.collectives.operands import (
    describe_operand,
    get_device,
    get_dtype_kind,
    unwrap_tensor,
    wrap_array,
)
from nbdist.errors import MismatchError

from ..sparse import sum_sparse

BITWISE_OPERATORS = {"band": torch.bitwise_and, "bor": torch.bitwise_or, "bxor": torch.bitwise_xor}


def allreduce(group: Group, tensors: list[Tensor], op: str) -> None:
    if op in BITWISE_OPERATORS:
        for tensor in tensors:
            rows = _call_transport(
                group, f"all_reduce({op})", "allgather", tensor[None], sizes=tensor.shape
            )
            tensor.copy_(functools.reduce(BITWISE_OPERATORS[op], rows))
    elif not all(_is_transport_operator(op, tensor) for tensor in tensors):
        allreduce(group, tensors, "sum")
        for tensor in tensors:  # an integer mean is truncated toward zero, as in NCCL
            rounding_mode = None if _is_transport_operator(op, tensor) else "trunc"
            tensor.div_(group.size, rounding_mode=rounding_mode)
    else:
        arrays = [unwrap_tensor(tensor, inplace=True) for tensor in tensors]
        transport = group.get_transport(next(filter(None, map(get_device, arrays)), None))
        is_single = len(arrays) == 1
        # The label is empty so that this matches a peer's `Group.try_fast_allreduce`.
        group.run_collective(
            lambda _: transport.allreduce(arrays[0] if is_single else arrays, op, True, ""),
            lambda: f"all_reduce({op}) {describe_operand(tensors[0] if is_single else tensors)}",
        )


def allreduce_sparse(group: Group, tensors: list[Tensor]) -> None:
    """Sums in place. `tensors` are the caller's own, so they may require gradients."""
    with torch.no_grad():
        for tensor in tensors:
            tensor.copy_(sum_sparse(tensor, group))


def reduce(group: Group, tensor: Tensor, op: str, root: int) -> None:
    run_barrier(group, f"reduce(dst={root})")
    allreduce(group, [tensor if group.rank == root else tensor.clone()], op)


def broadcast(group: Group, tensor: Tensor, root: int) -> None:
    _call_transport(group, f"broadcast(src={root})", "broadcast", tensor, group.ranks[root], True)


def run_barrier(group: Group, label: str) -> None:
    """Raises `MismatchError` unless all ranks pass the same `label`."""
    group.run_collective(methodcaller("barrier", label, None), lambda: label)


def all_gather_single(group: Group, target: Tensor, source: Tensor) -> None:
    # FSDP passes a slice of `target` as `source`. Given overlapping buffers, the transport would
    # allocate a temporary of `target`'s size, so copy the smaller one.
    if 0 <= source.data_ptr() - target.data_ptr() < target.nbytes:
        source = source.clone()
    _call_transport_into(group, "all_gather", "allgather", target, source.reshape(1, -1))


def all_gather_list(group: Group, targets: Sequence[Tensor], source: Tensor) -> None:
    counts = _count_elements(targets)
    gathered = _call_transport(group, "all_gather", "allgather", source.reshape(-1), sizes=counts)
    _split_into(targets, gathered)


def reduce_scatter_single(group: Group, target: Tensor, source: Tensor, op: str) -> None:
    rows = source.reshape(group.size, target.numel())
    if _is_transport_operator(op, source):
        _call_transport_into(group, f"reduce_scatter({op})", "reduce_scatter", target, rows, op)
    else:
        reduce_scatter_list(group, target, list(rows), op)


def reduce_scatter_list(group: Group, target: Tensor, sources: Sequence[Tensor], op: str) -> None:
    if _is_transport_operator(op, target) and len(set(_count_elements(sources))) == 1:
        reduce_scatter_single(group, target, _concatenate_flat(sources), op)
        return
    copies = [source.clone() for source in sources]
    allreduce(group, copies, op)
    _copy_into(target, copies[group.rank])


def gather(group: Group, targets: Sequence[Tensor], source: Tensor, root: int) -> None:
    """`targets` is empty except on `root`."""
    empty = source.new_empty(0)
    sources = [source if index == root else empty for index in range(group.size)]
    all_to_all_list(group, targets or [empty] * group.size, sources, f"gather(dst={root})")


def scatter(group: Group, target: Tensor, sources: Sequence[Tensor], root: int) -> None:
    """`sources` is empty except on `root`."""
    empty = target.new_empty(0)
    targets = [target if index == root else empty for index in range(group.size)]
    all_to_all_list(group, targets, sources or [empty] * group.size, f"scatter(src={root})")


def all_to_all_list(
    group: Group, targets: Sequence[Tensor], sources: Sequence[Tensor], name: str = "all_to_all"
) -> None:
    """Sends `sources[i]` to group rank i and receives `targets[i]` from it. Any may be empty."""
    send_counts = _count_elements(sources)
    _check_counts_match(group, name, _count_elements(targets), send_counts)
    received = _call_transport(group, name, "alltoall", _concatenate_flat(sources), send_counts)
    _split_into(targets, received)


def all_to_all_single(
    group: Group, target: Tensor, source: Tensor, receive_counts: list[int], send_counts: list[int]
) -> None:
    """Like `all_to_all_list`, for consecutive segments with the given element counts."""
    _check_counts_match(group, "all_to_all", receive_counts, send_counts)
    _call_transport_into(group, "all_to_all", "alltoall", target, source.reshape(-1), send_counts)


def _check_counts_match(
    group: Group, name: str, receive_counts: list[int], send_counts: list[int]
) -> None:
    """A collective that raises on all ranks if any sends more or less than its peer expects."""
    counts = group.run_collective(
        methodcaller("allgather", np.array([[send_counts, receive_counts]]), name), lambda: name
    )
    sent, expected = counts[:, 0], counts[:, 1].T  # both indexed by [sender, receiver]
    for sender, receiver in np.argwhere(sent != expected):
        raise MismatchError(
            f"in {name}, rank {group.ranks[sender]} sends {sent[sender, receiver]} elements to "
            f"rank {group.ranks[receiver]}, which expects {expected[sender, receiver]}"
        )


def _is_transport_operator(op: str, tensor: Tensor) -> bool:
    """Whether the transports implement `op` for `tensor`'s dtype."""
    return op not in BITWISE_OPERATORS and not (
        op == "mean" and get_dtype_kind(tensor.dtype) in "iu"
    )


def _call_transport(
    group: Group, name: str, method_name: str, source: Tensor, *options: Any, sizes: object = ""
) -> Any:
    """Returns the result as a tensor. The ranks must agree on `name` and `sizes`."""
    array = unwrap_tensor(source, inplace=True)
    method = getattr(group.get_transport(get_device(array)), method_name)
    result = group.run_collective(
        lambda _: method(array, *options, f"{name}{sizes}"),
        lambda: f"{name} {describe_operand(source)} {sizes}".rstrip(),
    )
    return wrap_array(result, "tensor")


def _call_transport_into(
    group: Group, name: str, method_name: str, target: Tensor, source: Tensor, *options: Any
) -> None:
    """Passes `target` as the transport's `out`, and copies the result if `out` was not used."""
    array, out = unwrap_tensor(source, inplace=True), unwrap_tensor(target, inplace=True)
    method = getattr(group.get_transport(get_device(array)), method_name)
    result = group.run_collective(
        lambda _: method(array, *options, name, out), lambda: f"{name} {describe_operand(source)}"
    )
    if result is not out:
        _copy_into(target, wrap_array(result, "tensor"))


def _count_elements(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def _concatenate_flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _copy_into(target: Tensor, source: Tensor) -> None:
    target.copy_(source.reshape(target.shape))


def _split_into(targets: Sequence[Tensor], source: Tensor) -> None:
    for target, segment in zip(targets, source.split(_count_elements(targets)), strict=True):
        _copy_into(target, segment)
