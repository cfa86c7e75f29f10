"""Exact collectives that several algorithms share."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nbdist.collectives import allreduce, alltoall
from nbdist.collectives.group import Group


def fill_missing_gradients(parameters: Sequence[Tensor], group: Group) -> list[Tensor]:
    """Returns the parameters that have a gradient on any rank, which becomes 0 where missing.

    A gradient that all ranks lack stays None.
    """
    used_mask = allreduce(np.array([p.grad is not None for p in parameters]), "max", group=group)
    used_parameters = [p for p, is_used in zip(parameters, used_mask, strict=True) if is_used]
    for p in used_parameters:
        p.grad = torch.zeros_like(p) if p.grad is None else p.grad
    return used_parameters


def average_gradients(parameters: Sequence[Tensor], group: Group) -> None:
    """Replaces each gradient by its exact mean, as algorithms do during warm-up."""
    gradients = [p.grad for p in fill_missing_gradients(parameters, group)]
    allreduce(gradients, "mean", inplace=True, group=group)


def permute_tensor(flat: Tensor, destination: int, group: Group) -> Tensor:
    """Sends `flat` to one rank, and returns the tensor that was sent to this rank.

    `destination` is an index in `group`, modulo its size. Each rank must be the destination of
    exactly one.
    """
    splits = [len(flat) * (index == destination % group.size) for index in range(group.size)]
    received: Tensor = alltoall(flat, splits, group=group)
    return received
