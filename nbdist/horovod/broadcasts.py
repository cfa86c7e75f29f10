"""Horovod's broadcast in all its variants, for tensors and objects."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nbdist import collectives
from nbdist.collectives.autograd import apply_with_gradient
from nbdist.collectives.group import Group, unpickle_on_rank
from nbdist.collectives.operands import describe_without_device_index, unwrap_tensor
from nbdist.serialization import pickling

from .matching import CallHandle, CallSignature, Request
from .reductions import grouped_allreduce
from .state import ProcessSet, global_process_set
from .tensors import clone_tensors, require_tensors

__all__ = ["broadcast", "broadcast_", "broadcast_async", "broadcast_async_", "broadcast_object"]


def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Copies the root's tensor to all ranks. The root's gradient is the mean of the ranks'.

    Args:
        tensor: The input, which is not modified. Its shape and dtype are equal on all ranks.
        root_rank: The sender's world rank, also within a process set.
        name: Matches the call across ranks. Unnamed calls are matched in order.
        process_set: The participating ranks.

    Returns:
        A new tensor with the root's values.

    Example:
        >>> indices = hvd.broadcast(torch.randperm(10), root_rank=0)
    """

    def run_forward(inputs: Sequence[Tensor]) -> list[Tensor]:
        return [broadcast_(inputs[0].detach().clone(), root_rank, name, process_set)]

    def run_backward(gradients: Sequence[Tensor]) -> list[Tensor]:
        [mean] = grouped_allreduce(gradients, process_set=process_set)
        return [mean if collectives.rank() == root_rank else torch.zeros_like(mean)]

    return apply_with_gradient(require_tensors([tensor]), run_forward, run_backward)[0]


def broadcast_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Overwrites `tensor` with the root's, and returns it. See `broadcast` for arguments.

    Example:
        >>> hvd.broadcast_(weights, root_rank=0)
    """
    return process_set.matcher.run_request(_build_request(tensor, root_rank, name, process_set))


def broadcast_async(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> CallHandle:
    """Starts a `broadcast` of a copy of `tensor`. Returns a handle for `synchronize`."""
    return broadcast_async_(clone_tensors([tensor])[0], root_rank, name, process_set)


def broadcast_async_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> CallHandle:
    """Starts an in-place `broadcast`. Do not use `tensor` until `synchronize(handle)` returns.

    Example:
        >>> handle = hvd.broadcast_async_(weights, root_rank=0)
    """
    return process_set.matcher.submit_request(_build_request(tensor, root_rank, name, process_set))


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Copies the root's object to all ranks.

    Args:
        obj: A picklable object. It is ignored except on the root.
        root_rank, name, process_set: As in `broadcast`.

    Returns:
        `obj` on the root, and a copy of it on the other ranks.

    Example:
        >>> config = hvd.broadcast_object(config, root_rank=0)
    """
    _check_root_rank(root_rank, process_set)
    is_root = collectives.rank() == root_rank
    pickled = pickling.dumps(obj) if is_root else b""

    def execute(group: Group) -> Any:
        return collectives.broadcast_object(pickled, root_rank, group=group)

    signature = CallSignature(f"an object from rank {root_rank}")
    request = Request("broadcast_object", name, signature, execute)
    received = process_set.matcher.run_request(request)
    return obj if is_root else unpickle_on_rank(received)


def _build_request(
    tensor: Tensor, root_rank: int, name: str | None, process_set: ProcessSet
) -> Request:
    _check_root_rank(root_rank, process_set)
    unwrap_tensor(require_tensors([tensor])[0], inplace=True)  # raises if no transport supports it

    def execute(group: Group) -> Any:
        return collectives.broadcast(tensor, root_rank, inplace=True, group=group)

    signature = CallSignature(f"{describe_without_device_index(tensor)} from rank {root_rank}")
    return Request("broadcast", name, signature, execute, [tensor])


def _check_root_rank(root_rank: int, process_set: ProcessSet) -> None:
    if root_rank not in process_set.group.ranks:
        raise ValueError(f"root_rank={root_rank} is not in {process_set}")
