"""Horovod's allgather in all its variants, for tensors and objects."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nbdist import collectives
from nbdist.collectives.autograd import apply_with_gradient
from nbdist.collectives.group import Group, unpickle_on_rank
from nbdist.serialization import pickling

from .matching import CallHandle, CallSignature, Request
from .reductions import grouped_allreduce
from .state import ProcessSet, global_process_set
from .tensors import clone_tensors, require_tensors, validate_rows

__all__ = [
    *["allgather", "allgather_async", "grouped_allgather", "grouped_allgather_async"],
    "allgather_object",
]


def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Concatenates the ranks' tensors along axis 0. Gradients are averaged over the ranks.

    Args:
        tensor: The input, with ndim >= 1. Only its number of rows may differ between ranks.
        name: Matches the call across ranks. Unnamed calls are matched in order.
        process_set: The participating ranks.

    Returns:
        A new tensor with all ranks' rows, in rank order.

    Example:
        >>> all_predictions = hvd.allgather(predictions)
    """
    return grouped_allgather([tensor], name, process_set)[0]


def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> CallHandle:
    """Starts an `allgather` of a copy of `tensor`. Returns a handle for `synchronize`."""
    request = _build_request(clone_tensors([tensor]), name, is_grouped=False)
    return process_set.matcher.submit_request(request)


def grouped_allgather(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Tensor]:
    """`allgather` of each of `tensors` in one call. Returns a list of the results."""

    def run_forward(inputs: Sequence[Tensor]) -> Any:
        return process_set.matcher.run_request(_build_request(inputs, name))

    def run_backward(gradients: Sequence[Tensor]) -> list[Tensor]:
        means = grouped_allreduce(gradients, process_set=process_set)
        row_counts = allgather(torch.tensor([list(map(len, tensors))]), None, process_set)
        offsets = row_counts[: process_set.group.rank].sum(0).tolist()
        return [
            mean[offset : offset + len(tensor)]
            for mean, offset, tensor in zip(means, offsets, tensors, strict=True)
        ]

    return apply_with_gradient(require_tensors(tensors), run_forward, run_backward)


def grouped_allgather_async(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> CallHandle:
    """`allgather_async` of each of `tensors` in one call. Returns one handle, for a list."""
    return process_set.matcher.submit_request(_build_request(clone_tensors(tensors), name))


def allgather_object(obj: Any, name: str | None = None) -> list[Any]:
    """Collects an object from every rank.

    Args:
        obj: A picklable object.
        name: As in `allgather`.

    Returns:
        A copy of each rank's `obj`, in rank order.

    Example:
        >>> hostnames = hvd.allgather_object(socket.gethostname())
    """
    pickled = pickling.dumps(obj)

    def execute(group: Group) -> Any:
        return collectives.allgather_object(pickled, group=group)

    request = Request("allgather_object", name, CallSignature("an object"), execute)
    return list(map(unpickle_on_rank, global_process_set.matcher.run_request(request)))


def _build_request(tensors: Sequence[Tensor], name: str | None, is_grouped: bool = True) -> Request:
    def execute(group: Group) -> Any:
        outputs = collectives.allgather(list(tensors), group=group)
        return outputs if is_grouped else outputs[0]

    return Request("allgather", name, CallSignature(validate_rows(tensors)), execute, tensors)
