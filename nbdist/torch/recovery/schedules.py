"""Broadcasts what changes on a schedule: hyperparameters, schedulers and the loss scale."""

import itertools
from collections.abc import Mapping, MutableMapping, Sequence
from numbers import Number
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nbdist.collectives import broadcast_object
from nbdist.collectives.group import Group
from nbdist.serialization.references import find_instances

from .optimizers import get_record, unwrap_optimizer

type Values = dict[str, Any]


def list_schedulers(optimizer: Optimizer) -> list[LRScheduler]:
    """Returns the live schedulers of the plain `optimizer`, and those of its wrappers."""
    return [
        scheduler
        for scheduler in find_instances(LRScheduler)
        if "optimizer" in vars(scheduler) and unwrap_optimizer(scheduler.optimizer) is optimizer
    ]


def broadcast_schedules(optimizers: Sequence[Optimizer], root: int, group: Group) -> None:
    """Gives the plain `optimizers`, their schedulers and their scalers the values of `root`."""
    for optimizer in optimizers:
        schedulers = list_schedulers(optimizer)
        local_values = (
            list(map(_select_numeric_values, optimizer.param_groups)),
            [(type(s).__name__, _select_numeric_values(vars(s))) for s in schedulers],
        )
        hyperparameters, scheduler_states = broadcast_object(local_values, root, group=group)
        if group.host.rank != root:
            for param_group, values in zip(optimizer.param_groups, hyperparameters, strict=False):
                _assign_values(param_group, values)
            _load_scheduler_states(schedulers, scheduler_states)
        get_record(optimizer).scaler_synchronizer.broadcast_scale(root, group)


def _load_scheduler_states(
    schedulers: Sequence[LRScheduler], states: Sequence[tuple[str, Values]]
) -> None:
    """Pairs them by class and similarity, since some ranks may still have a dropped scheduler."""

    def count_differences(indices: tuple[int, int]) -> int:
        local_values, (_, values) = vars(schedulers[indices[0]]), states[indices[1]]
        return sum(repr(local_values.get(name)) != repr(value) for name, value in values.items())

    pairs = [
        (scheduler_index, state_index)
        for scheduler_index, state_index in itertools.product(
            range(len(schedulers)), range(len(states))
        )
        if type(schedulers[scheduler_index]).__name__ == states[state_index][0]
    ]
    pairs.sort(key=count_differences)
    while pairs:
        scheduler_index, state_index = pairs[0]
        _assign_values(vars(schedulers[scheduler_index]), states[state_index][1])
        pairs = [pair for pair in pairs if pair[0] != scheduler_index and pair[1] != state_index]


def _select_numeric_values(values: Mapping[str, Any]) -> Values:
    """Omits parameters, functions, optimizers and nested schedulers, which are the rank's own."""

    def is_numeric(value: object) -> bool:
        if isinstance(value, list | tuple):
            return all(map(is_numeric, value))
        return isinstance(value, Number) or (isinstance(value, Tensor) and value.numel() == 1)

    return {name: value for name, value in values.items() if name != "params" and is_numeric(value)}


def _assign_values(target: MutableMapping[str, Any], values: Values) -> None:
    for name, value in values.items():
        if isinstance(target.get(name), Tensor):  # a compiled step may have captured it
            target[name].detach().fill_(float(value))
        else:
            target[name] = value
