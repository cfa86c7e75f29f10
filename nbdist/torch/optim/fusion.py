"""Selects torch's fused update on the CPU, where torch would loop over the tensors in Python.

The fused kernels check no shape or stride, and count no write, so this module does both.
"""

from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer

from nbdist.compat.torch import has_step_hooks
from nbdist.core import hash_dense_layouts

_FUSABLE_CLASSES = (SGD, Adagrad, Adam, AdamW)  # a subclass may have its own rule


class FusedUpdate:
    """A context for one `optimizer.step`, after which its groups have their own options again."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.is_disabled = type(optimizer) not in _FUSABLE_CLASSES or has_step_hooks(optimizer)
        """Must be set on all ranks if it is on any, since the loop rounds differently."""
        self._optimizer = optimizer
        self._groups: list[dict[str, Any]] = []
        self._written_tensors: list[Tensor] = []

    def __enter__(self) -> None:
        """A closure computes its gradients within the step, so `select_groups` is separate."""

    def __exit__(self, *_: object) -> None:
        while self._groups:
            self._groups.pop()["fused"] = None
        torch.autograd.graph.increment_version(self._written_tensors)
        self._written_tensors.clear()

    def select_groups(self) -> None:
        """Fuses each group that allows it. Its gradients must not be replaced afterwards."""
        if self.is_disabled:
            return
        optimizer = self._optimizer
        for group in filter(_has_default_implementation, optimizer.param_groups):
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if (layout := hash_dense_layouts(parameters)) is None:
                continue
            states = [optimizer.state.get(parameter, {}) for parameter in parameters]
            names = set(chain.from_iterable(states)) - {"step"}
            buffers: list[Any] = [[state.get(name) for state in states] for name in names]
            gradients = [parameter.grad for parameter in parameters]
            if all(hash_dense_layouts(tensors) == layout for tensors in (gradients, *buffers)):
                self._written_tensors += chain(parameters, *buffers)
                self._groups.append(group)
                group["fused"] = True


def _has_default_implementation(group: dict[str, Any]) -> bool:
    return (
        group.get("fused", False) is None
        and group["foreach"] is None
        and not (group["differentiable"] or group.get("capturable"))
    )
