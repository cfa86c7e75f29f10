"""Carries optimizer and scheduler state into a second `fit`, for which Lightning recreates both."""

import warnings
from collections.abc import Sequence
from typing import Any

from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from nbdist.torch.state import list_parameters


def transfer_optimizer_state(
    old_optimizers: Sequence[Optimizer], new_optimizers: Sequence[Optimizer]
) -> set[Optimizer]:
    """Copies the state of shared parameters between optimizers of the same index and type.

    Hyperparameters are not copied, so a changed learning rate takes effect.

    Returns:
        The new optimizers that continue an old one.
    """
    resumed_optimizers = set()
    for old, new in zip(old_optimizers, new_optimizers, strict=False):
        old_parameters = set(list_parameters(old))
        shared_parameters = [p for p in list_parameters(new) if p in old_parameters]
        if type(old) is type(new) and shared_parameters:
            new.state.update({p: old.state[p] for p in shared_parameters if p in old.state})
            resumed_optimizers.add(new)
    return resumed_optimizers


def transfer_scheduler_state(
    old_configs: Sequence[LRSchedulerConfig],
    new_configs: Sequence[LRSchedulerConfig],
    resumed_optimizers: set[Optimizer],
) -> None:
    """Advances each scheduler of `resumed_optimizers` to the position of the old one."""
    for old_config, new_config in zip(old_configs, new_configs, strict=False):
        old, new = old_config.scheduler, new_config.scheduler
        if type(old) is not type(new) or new.optimizer not in resumed_optimizers:
            continue
        if isinstance(new, ReduceLROnPlateau):
            _copy_plateau_state(old, new)
        else:
            _replay_scheduler_steps(old, new)


def _copy_plateau_state(old: Any, new: ReduceLROnPlateau) -> None:
    """Its steps depend on past metrics and cannot be replayed. New hyperparameters restart it."""
    if new.optimizer.defaults == old.optimizer.defaults:
        new.load_state_dict(old.state_dict())
        groups = zip(old.optimizer.param_groups, new.optimizer.param_groups, strict=False)
        for old_group, new_group in groups:
            new_group["lr"] = old_group["lr"]


def _replay_scheduler_steps(old: Any, new: Any) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # scheduler.step() before optimizer.step()
        for _ in range(getattr(old, "last_epoch", 0) - getattr(new, "last_epoch", 0)):
            new.step()
