"""The pickling rules of one pull or restart, for torch's objects."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from nbdist.serialization.fingerprints import RankSpecific
from nbdist.serialization.transfers import visit_objects

from ..optimizer import DistributedOptimizer
from ..state import is_sharded
from . import replicated
lazy from .sharded import ShardedObjects


class TransferRules:
    """Classifies the objects that `variables` reach as sharded, replicated or the rank's own.

    Attributes:
        sharded_names: The variables that hold sharded tensors, which all ranks must gather.
    """

    def __init__(self, variables: Mapping[str, Any], is_restart: bool) -> None:
        self.sharded_names: list[str] = []
        self._is_restart = is_restart
        self._sharded: ShardedObjects | None = None
        self._has_sharded_tensor = False
        if "torch.distributed.tensor" in sys.modules:
            self._sharded = ShardedObjects(is_restart)
            for name, value in variables.items():
                self._has_sharded_tensor = False
                visit_objects(value, self._visit_object)
                self.sharded_names += [name] * self._has_sharded_tensor

    def gather_tensors(self) -> None:
        """A collective of all ranks, if there are `sharded_names`."""
        if self._sharded:
            self._sharded.gather_tensors()

    def create_finalizer(self) -> object:
        """Returns an object that a restart must pickle after the variables."""
        return self._sharded and self._sharded.create_finalizer()

    def reduce_object(self, value: Any) -> Any:
        if self._is_restart:
            reduction = replicated.reduce_for_restart(value)
        else:
            reduction = replicated.reduce_for_pull(value)
        if reduction is NotImplemented and self._sharded:
            return self._sharded.reduce_object(value)
        return reduction

    def _visit_object(self, value: Any) -> Any:
        assert self._sharded
        self._sharded.visit_object(value)
        self._has_sharded_tensor |= is_sharded(value)
        return (tuple, ()) if isinstance(value, Tensor) else self.reduce_object(value)


def create_summarizer() -> Callable[[Any], Any]:
    """Returns the `summarize` of `compute_fingerprints`, which omits replicated objects."""
    replicated_objects = replicated.ReplicatedObjects()

    def summarize_object(value: Any) -> Any:
        if value in replicated_objects:
            return "replicated or sharded"
        if isinstance(value, torch.nn.Module):
            replicated_objects.visit_module(value)
        if isinstance(value, DistributedOptimizer):
            return [value.optimizer]
        if isinstance(value, DistributedDataParallel):
            return [value.module]
        if isinstance(value, torch.Generator):
            return RankSpecific(value.get_state())
        return None

    return summarize_object
