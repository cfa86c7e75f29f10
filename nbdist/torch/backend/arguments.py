"""Validates torch.distributed's arguments, and converts them for `transfers`."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nbdist.collectives.group import Group
from nbdist.collectives.operands import describe_operand, get_dtype_kind, unwrap_tensor
from nbdist.collectives.operators import require_gpu_reducible_dtype
from nbdist.system.accelerator import is_on_device

from .transfers import BITWISE_OPERATORS

OPERATOR_NAMES = {
    int(getattr(dist.ReduceOp, torch_name)): name
    for torch_name, name in {
        "SUM": "sum",
        "AVG": "mean",
        "MIN": "min",
        "MAX": "max",
        "PRODUCT": "prod",
        **{name.upper(): name for name in BITWISE_OPERATORS},
    }.items()
}
"""nbdist's operator name for each `ReduceOp` value."""

_UNSUPPORTED_DTYPE_KINDS = {
    "sum": "b",
    "mean": "b",
    "min": "c",
    "max": "c",
    **dict.fromkeys(BITWISE_OPERATORS, "fc"),
}
"""By operator, as NumPy's kind codes: b is boolean, c is complex, f is floating-point."""


def resolve_operator(opts: Any, tensors: Sequence[Tensor]) -> str:
    """Returns the operator name for `opts`, which is an options object, a `ReduceOp` or None."""
    reduce_op = getattr(opts, "reduceOp", opts) or dist.ReduceOp.SUM
    op_type: Any = getattr(reduce_op, "op", reduce_op)
    op = OPERATOR_NAMES.get(int(op_type))
    dtype_kinds = {get_dtype_kind(tensor.dtype) for tensor in tensors}
    if dtype_kinds == {"b"} and op == "sum":
        return "max"  # a logical OR, as on Gloo
    if op is None or not dtype_kinds.isdisjoint(_UNSUPPORTED_DTYPE_KINDS.get(op, "")):
        raise TypeError(
            f"the backend nbdist does not support op={op_type.name} for "
            f"{describe_operand(list(tensors))}"
        )
    for tensor in tensors:
        if is_on_device(tensor):
            require_gpu_reducible_dtype(tensor.dtype)
    return op


def resolve_root(group: Group, opts: Any) -> int:
    """Returns the root's group rank."""
    if (root := opts.rootRank if opts else 0) not in range(group.size):
        raise ValueError(f"the root must be a group rank in 0..{group.size - 1}, got {root}")
    return int(root)


def get_peer_world_ranks(group: Group, group_rank: int | None) -> list[int]:
    """Returns the world rank of `group_rank` in a list, or with None those of all other members."""
    peers = [
        rank
        for index, rank in enumerate(group.ranks)
        if index != group.rank and group_rank in (None, index)
    ]
    if not peers:
        raise ValueError(
            f"the peer must be a group rank in 0..{group.size - 1} other than the caller's "
            f"({group.rank}), got {group_rank}"
        )
    return peers


def to_list(tensors: Any) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def get_views(tensors: Any) -> list[Tensor]:
    """Returns views whose modification autograd does not track, as with torch's own backends."""
    for tensor in (tensors := to_list(tensors)):
        unwrap_tensor(tensor, inplace=True)  # raises if no transport supports the tensor
    return [tensor.data for tensor in tensors]


def get_same_dtype_views(tensors: Sequence[Tensor]) -> list[Tensor]:
    if len({tensor.dtype for tensor in tensors}) > 1:
        raise TypeError(
            f"inputs and outputs must have the same dtype, got {describe_operand(list(tensors))}"
        )
    return get_views(tensors)


def require_element_count(tensor: Tensor, count: int) -> None:
    if tensor.numel() != count:
        raise ValueError(f"expected a tensor of {count} elements, got {describe_operand(tensor)}")


def require_one_per_rank[T](group: Group, items: Sequence[T]) -> Sequence[T]:
    if len(items) != group.size:
        raise ValueError(f"expected a list of {group.size} items, one per rank, got {len(items)}")
    return items


def count_split_elements(group: Group, tensor: Tensor, splits: Sequence[int]) -> list[int]:
    """Converts `splits` from rows to elements. An empty `splits` divides `tensor` evenly."""
    splits = require_one_per_rank(group, splits or [len(tensor) // group.size] * group.size)
    if sum(splits) != len(tensor) or min(splits) < 0:
        raise ValueError(
            f"split sizes must be non-negative and sum to the tensor's {len(tensor)} rows, "
            f"got {list(splits)}"
        )
    return [row_count * tensor.shape[1:].numel() for row_count in splits]


def find_accelerator_device(arguments: Sequence[Any]) -> torch.device | None:
    """Returns the device of the first GPU tensor in nested lists and tuples."""
    for argument in arguments:
        if isinstance(argument, Tensor) and is_on_device(argument):
            return argument.device
        if isinstance(argument, list | tuple) and (device := find_accelerator_device(argument)):
            return device
    return None
