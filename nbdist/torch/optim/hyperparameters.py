"""The check, before each update, that all ranks are about to apply the same one."""

import math
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from nbdist.collectives import allreduce
from nbdist.collectives.group import Group
from nbdist.errors import MismatchError

_SCHEDULED_HYPERPARAMETERS = ("lr", "momentum", "betas", "weight_decay")
_GRADIENT_SCALE_TOLERANCE = 0.02  # above the rounding error of bfloat16


def require_equal_update(
    optimizer: Optimizer, gradient_scale: float | None, signals: list[int], group: Group
) -> list[int]:
    """Raises `MismatchError` unless the ranks' updates have equal settings. A collective.

    Args:
        optimizer: The optimizer whose scheduled hyperparameters are compared.
        gradient_scale: The factor by which the user scaled gradients that were not averaged yet,
            or None if it is unknown.
        signals: Numbers that travel in the same call, which saves a collective.
        group: The ranks that take the step. Those in `join` are left out.

    Returns:
        The maximum of each of `signals` over all ranks.
    """
    entries = [
        (param_group, name)
        for param_group in optimizer.param_groups
        for name in _SCHEDULED_HYPERPARAMETERS
        if param_group.get(name) is not None
    ]
    values = [_get_hyperparameter(*entry) for entry in entries]
    scales = [-math.inf] * 2 if gradient_scale is None else [gradient_scale, -gradient_scale]
    # The maxima of the negated values are the minima.
    local_bounds = values + [-value for value in values]
    maxima = allreduce(np.array([*signals, *local_bounds, *scales]), "max", group=group).tolist()
    *bounds, max_scale, negated_min_scale = maxima[len(signals) :]
    if bounds != local_bounds:
        _raise_hyperparameter_mismatch(entries, values, group.active_subgroup)
    if max_scale > -negated_min_scale * (1 + _GRADIENT_SCALE_TOLERANCE):
        raise MismatchError(
            f"the ranks scaled their gradients by factors from {-negated_min_scale:.3g} to "
            f"{max_scale:.3g} before these were averaged, as clipping does after no_sync() or "
            "fewer passes than backward_passes_per_step. Call optimizer.synchronize() before "
            "clipping or scaling gradients."
        )
    return list(map(int, maxima[: len(signals)]))


def _raise_hyperparameter_mismatch(
    entries: list[tuple[dict[str, Any], str]], values: list[float], group: Group
) -> None:
    """Applies the first rank's values beforehand, so that a corrected loop can continue."""
    columns = zip(*group.exchange_objects(values, "the comparison of hyperparameters"), strict=True)
    differences = []
    for (param_group, name), column in zip(entries, columns, strict=True):
        if len(set(column)) > 1:
            differences.append(f"{name}={dict(zip(group.ranks, column, strict=True))}")
            _set_hyperparameter(param_group, name, column[0])
    raise MismatchError(
        f"the optimizer's hyperparameters differ by rank: {differences[0]}. The step was not "
        f"taken, and all ranks now have the values of rank {group.ranks[0]}. Step a scheduler on "
        'all ranks, and pass it a metric of all ranks: scheduler.step(nbdist.allreduce(loss, "mean"'
        ')). If a counter sets the values, follow join() by step = nbdist.allreduce(step, "max").'
    )


def _get_hyperparameter(param_group: dict[str, Any], name: str) -> float:
    return float(param_group[name][0] if name == "betas" else param_group[name])


def _set_hyperparameter(param_group: dict[str, Any], name: str, value: float) -> None:
    if isinstance(param_group[name], Tensor):
        param_group[name].fill_(value)
    else:
        param_group[name] = (value, *param_group[name][1:]) if name == "betas" else value
