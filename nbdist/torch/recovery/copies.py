"""Extends the first broadcast of a model to its earlier copies, such as a target network."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn import Parameter

from nbdist.collectives.group import Group
from nbdist.serialization.references import find_instances

from ..state import compute_checksum, is_plain_tensor

_overwritten_copies: list[tuple[Tensor, Tensor, int]] = []
"""In a job with its own world: each copy, its previous value and the checksum of its new one."""


@contextmanager
def preserve_copies() -> Iterator[None]:
    """Undoes `update_copies`, which also finds the notebook's tensors that a trial never uses.

    One that has changed since is the trial's own, or has been restored with the trial's objects.
    """
    try:
        yield
    finally:
        while _overwritten_copies:
            copy, previous, checksum = _overwritten_copies.pop()
            if compute_checksum([copy]) == checksum:
                copy.data.copy_(previous)


@contextmanager
def update_copies(tensors: Mapping[str, Tensor], root: int, group: Group) -> Iterator[None]:
    """Surrounds a broadcast of `tensors` from `root`, after which their copies equal them again.

    A copy is another tensor with the same values, in a module or not. Entering is a collective.
    """
    tensors = {name: tensor for name, tensor in tensors.items() if is_plain_tensor(tensor)}
    checksums = group.exchange_objects(compute_checksum(tensors.values()), "wrapping")
    if len(set(checksums)) == 1:
        yield
        return
    copies = _find_copies(tensors)
    names_by_rank = group.exchange_objects(set(copies), "wrapping")
    yield
    root_names = names_by_rank[group.ranks.index(root)]
    with torch.no_grad():
        for name in copies.keys() & root_names:
            for copy in copies[name]:
                previous = copy.clone() if group.host.parent else None
                copy.copy_(tensors[name])
                if previous is not None:
                    _overwritten_copies.append((copy, previous, compute_checksum([copy])))
    if stale_names := [
        name
        for name in copies.keys() - root_names
        if not copies[name][0].to(tensors[name].device).equal(tensors[name])
    ]:
        warnings.warn(
            f"rank {group.host.rank} has a copy of the model's {min(stale_names)} that rank {root} "
            "lacks, so that copy keeps this rank's own weights. Copy the model after wrapping it, "
            "or call nbdist.torch.broadcast_parameters on the copy.",
            stacklevel=3,
        )


def _find_copies(tensors: Mapping[str, Tensor]) -> dict[str, list[Tensor]]:
    addresses = {tensor.data_ptr() for tensor in tensors.values()}
    candidates = defaultdict(list)
    for tensor in filter(is_plain_tensor, find_instances(Tensor)):
        candidates[tensor.shape, tensor.dtype].append(tensor)
    copies = defaultdict(list)
    for name, tensor in tensors.items():
        for candidate in candidates[tensor.shape, tensor.dtype]:
            is_equal = candidate.to(tensor.device).equal(tensor)
            if is_equal and candidate.data_ptr() not in addresses and not _is_constant(tensor):
                copies[name].append(candidate)
    if len(copies) == 1:  # one plain tensor may be the data that initialized a parameter
        for matches in copies.values():
            matches[:] = [match for match in matches if isinstance(match, Parameter)]
    return {name: matches for name, matches in copies.items() if matches}


def _is_constant(tensor: Tensor) -> bool:
    """Unrelated tensors are equal if they were filled with one value, such as zero biases."""
    values = tensor.detach().flatten()
    return bool((values == (values[:1] if len(values) > 1 else 0)).all())
