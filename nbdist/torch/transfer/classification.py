"""What a restart that keeps all variables must know about torch's objects."""

from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, IterableDataset, Sampler

from nbdist.collectives.world import get_world

from ..optimizer import DistributedOptimizer
from ..recovery.optimizers import find_optimizers, unwrap_optimizer
from ..state import is_sharded, list_parameters
from .replicated import RESTORE_CALLBACK_ATTRIBUTE, ReplicatedObjects

_SHARD_COUNT_ATTRIBUTES = ("num_replicas", "num_processes", "num_shards", "world_size")


class TorchClassifier:
    """Classifies objects for a new world.

    Args:
        new_size: The number of ranks after the restart.
        has_new_ranks: Whether one of them replaces no idle rank.
    """

    def __init__(self, new_size: int, has_new_ranks: bool) -> None:
        self._is_resized = new_size != get_world().size
        self._has_new_ranks = has_new_ranks
        self._trained = ReplicatedObjects()
        self._subgroup_parameter_ids = {
            id(parameter)
            for optimizer in filter(_has_subgroup, find_optimizers())
            for parameter in list_parameters(optimizer)
        }

    def is_replicated(self, value: Any) -> bool:
        """Whether data-parallel training keeps `value` equal on all ranks."""
        if isinstance(value, LRScheduler):
            return self.is_replicated(vars(value).get("optimizer"))
        if isinstance(value, Optimizer):
            parameters = list_parameters(unwrap_optimizer(value))
            return all(map(self.is_replicated, parameters))
        if isinstance(value, Module):
            trainable = (parameter for parameter in value.parameters() if parameter.requires_grad)
            return any(map(self.is_replicated, value.parameters())) and all(
                map(self.is_replicated, trainable)
            )
        return value in self._trained and id(value) not in self._subgroup_parameter_ids

    def is_trained_model(self, value: Any) -> bool:
        """Whether `value` holds weights of data-parallel training, other than shards."""
        return (
            isinstance(value, Module)
            and "_parameters" in vars(value)
            and any(p in self._trained and not is_sharded(p) for p in value.parameters(False))
        )

    def is_training_state(self, value: Any) -> bool:
        """Whether a copy of `value` would be detached from the rank's replica."""
        return isinstance(value, Tensor | Optimizer) and value in self._trained

    def is_synchronized_by_recovery(self, value: Any) -> bool:
        """Whether the ranks' values need no comparison, although a failure may separate them."""
        return isinstance(value, Optimizer | LRScheduler) and self.is_replicated(value)

    def is_restored_collectively(self, value: Any) -> bool:
        """Whether unpickling `value` is a collective of the whole world."""
        if isinstance(value, DistributedOptimizer):
            return not _has_subgroup(value.optimizer)
        is_modified = isinstance(value, Optimizer) and RESTORE_CALLBACK_ATTRIBUTE in vars(value)
        return is_modified or isinstance(value, DistributedDataParallel)

    def require_valid_object(self, value: Any) -> None:
        """Raises TypeError for an object that would be wrong in the new world."""
        if self._is_resized and isinstance(value, Sampler | IterableDataset | DataLoader):
            size = get_world().size
            if any(vars(value).get(name) == size for name in _SHARD_COUNT_ATTRIBUTES):
                raise TypeError(f"its {type(value).__name__} shards the data for {size} ranks")
        is_wrapper = isinstance(value, DistributedOptimizer)
        if self._has_new_ranks and is_wrapper and _has_subgroup(value.optimizer):
            raise TypeError("its optimizer is wrapped for a subgroup of the old ranks")


def _has_subgroup(optimizer: Optimizer) -> bool:
    replica = vars(optimizer).get("_replica")
    return replica is not None and replica.algorithm.group is not get_world()
