"""Moves DDP models and optimizers whose state is equal on all ranks."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from nbdist.collectives.replicas import list_replica_owners
from nbdist.compat.torch_training import restore_ddp
from nbdist.serialization.references import find_instances

from ..backend import init
from ..backend.process_group import BACKEND_NAME
from ..optimizer import DistributedOptimizer
from ..recovery.optimizers import find_optimizers
from ..state import is_sharded, list_parameters

RESTORE_CALLBACK_ATTRIBUTE = "_restore_after_restart"
"""Of a plain optimizer that was modified in place: a picklable function that does so again."""


class ProcessGroupInitializer:
    """Unpickling it initializes torch.distributed with the current backend, and gives None."""

    def __reduce__(self) -> tuple[Any, ...]:
        return initialize_process_group, (str(dist.get_backend()),)


def reduce_for_pull(value: Any) -> Any:
    """A DDP model is pulled as its module, since the kernel has no process group."""
    if isinstance(value, DistributedDataParallel):
        return _get_argument, (value.module,)
    return NotImplemented


def reduce_for_restart(value: Any) -> Any:
    if isinstance(value, DistributedDataParallel):
        arguments = type(value), ProcessGroupInitializer()
        return _create_instance, arguments, value.__getstate__(), None, None, restore_ddp
    if isinstance(value, DistributedOptimizer):
        return value._reduce_for_restart()
    if isinstance(value, dist.ProcessGroup) and value is dist.group.WORLD:
        return _get_default_group, (ProcessGroupInitializer(),)
    if isinstance(value, Optimizer) and (callback := vars(value).get(RESTORE_CALLBACK_ATTRIBUTE)):
        state = value.__getstate__(), callback
        return _create_instance, (type(value),), state, None, None, _set_optimizer_state
    return NotImplemented


class ReplicatedObjects:
    """The tensors and optimizers that data-parallel training keeps equal.

    A model's buffers are among them, although a batch norm's statistics differ slightly.
    """

    def __init__(self) -> None:
        self._ids: set[int] = set()
        optimizers = find_optimizers()
        for owner in *list_replica_owners(), *find_instances(DistributedDataParallel):
            if isinstance(owner, Module) and "_modules" in vars(owner):
                self._add_model(owner)
        for optimizer in optimizers:
            if vars(optimizer).keys() & {"_replica", RESTORE_CALLBACK_ATTRIBUTE}:
                self._ids.update(map(id, list_parameters(optimizer)))
            if (model := getattr(vars(optimizer).get("_replica"), "model", None)) is not None:
                self._add_model(model)
        self._ids |= {id(o) for o in optimizers if self._has_replicated(list_parameters(o))}

    def __contains__(self, value: object) -> bool:
        return id(value) in self._ids or is_sharded(value)

    def visit_module(self, module: Module) -> None:
        """Adds the other tensors of a model that has replicated parameters."""
        if "_modules" in vars(module) and self._has_replicated(module.parameters()):
            self._add_model(module)

    def _has_replicated(self, parameters: Iterable[torch.Tensor]) -> bool:
        return any(parameter in self for parameter in parameters)

    def _add_model(self, model: Module) -> None:
        self._ids.update(map(id, (*model.parameters(), *model.buffers())))


def _get_argument(value: Any) -> Any:
    return value


def initialize_process_group(backend: str) -> None:
    if backend == BACKEND_NAME:
        init()
    elif not dist.is_initialized():
        dist.init_process_group(None if backend == dist.Backend.UNDEFINED else backend)


def _get_default_group(_initializer: None) -> Any:
    return dist.group.WORLD


def _create_instance(cls: Any, _initializer: None = None) -> object:
    return cls.__new__(cls)


def _set_optimizer_state(
    optimizer: Optimizer, saved: tuple[dict[str, Any], Callable[[Optimizer], object]]
) -> None:
    state, callback = saved
    optimizer.__setstate__(state)
    callback(optimizer)
