"""Records every optimizer's updates and scaler, and matches optimizers across ranks."""

import functools
import time
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.compiler import is_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from nbdist.collectives.group import Group
from nbdist.compat.torch_training import call_before_unscaling
from nbdist.serialization.references import find_instances

from ..state import list_parameters
from .scaling import GradScalerSynchronizer


@dataclass
class OptimizerRecord:
    update_count: int = 0
    is_update_incomplete: bool = False
    last_update_time: float = 0
    scaler_synchronizer: GradScalerSynchronizer = field(default_factory=GradScalerSynchronizer)


_records = WeakKeyDictionary[Optimizer, OptimizerRecord]()


@functools.cache
def track_updates() -> None:
    register_optimizer_step_pre_hook(_begin_update)
    register_optimizer_step_post_hook(_end_update)


@functools.cache
def track_scalers() -> None:
    call_before_unscaling(register_scaler)


def get_record(optimizer: Optimizer) -> OptimizerRecord:
    return _records.get(optimizer) or _records.setdefault(optimizer, OptimizerRecord())


def list_records(parameter_ids: Set[int]) -> list[OptimizerRecord]:
    """Returns the records of the optimizers that update any of those parameters."""
    return [
        record
        for optimizer, record in list(_records.items())
        if any(not parameter_ids.isdisjoint(map(id, g["params"])) for g in optimizer.param_groups)
    ]


def unwrap_optimizer(optimizer: Optimizer) -> Optimizer:
    """Returns the optimizer within wrappers such as `DistributedOptimizer` and Accelerate's."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner
    return optimizer


def find_optimizers() -> list[Optimizer]:
    """Returns the live optimizers, without wrappers and those whose constructor has failed."""
    return [value for value in find_instances(Optimizer) if "param_groups" in vars(value)]


def find_common_optimizers(weights: Mapping[str, Tensor], group: Group) -> list[Optimizer]:
    """Returns the optimizers of `weights` that all ranks have, in the same order. A collective.

    Of several with the same class, weights and default hyperparameters, it takes the one used last.
    """
    names_by_id = {id(weight): name for name, weight in weights.items()}
    optimizers = {}
    for optimizer in sorted(find_optimizers(), key=lambda o: get_record(o).last_update_time):
        names = [names_by_id.get(id(parameter)) for parameter in list_parameters(optimizer)]
        if any(names):
            defaults = {k: v for k, v in optimizer.defaults.items() if isinstance(v, int | float)}
            optimizers[f"{type(optimizer).__name__} {names} {defaults}"] = optimizer
    keys_by_rank = group.exchange_objects(set(optimizers), "the comparison of optimizers")
    return [optimizers[key] for key in sorted(set.intersection(*keys_by_rank))]


def register_scaler(scaler: GradScaler, optimizer: Optimizer) -> None:
    """Records that `scaler` unscales the gradients of `optimizer`, which may be a wrapper."""
    if scaler.is_enabled():
        record = get_record(unwrap_optimizer(optimizer))
        record.scaler_synchronizer.register_scaler(scaler, optimizer)


def _begin_update(optimizer: Optimizer, *_: object) -> None:
    if not is_compiling():  # a compiled step goes uncounted, and only its checksum is compared
        get_record(optimizer).is_update_incomplete = True


def _end_update(optimizer: Optimizer, *_: object) -> None:
    if not is_compiling():
        record = get_record(optimizer)
        record.update_count += 1
        record.is_update_incomplete, record.last_update_time = False, time.monotonic()
