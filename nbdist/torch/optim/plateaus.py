"""Detects a rate that `ReduceLROnPlateau` set from one rank's metric, which `join` would spread."""

from collections.abc import Mapping
from itertools import combinations
from typing import NamedTuple

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from nbdist.errors import MismatchError

from ..recovery.schedules import list_schedulers


class PlateauState(NamedTuple):
    """An optimizer's rates, and by `last_epoch` what its schedulers have made of their metric."""

    learning_rates: list[float]
    summaries: dict[int, tuple[float, int]]


def get_plateau_state(optimizer: Optimizer) -> PlateauState:
    summaries = {
        scheduler.last_epoch: (scheduler.best, scheduler.num_bad_epochs)
        for scheduler in list_schedulers(optimizer)
        if isinstance(scheduler, ReduceLROnPlateau)
    }
    groups = optimizer.param_groups if summaries else ()
    return PlateauState([float(group["lr"]) for group in groups], summaries)


def require_common_metric(states: Mapping[int, PlateauState], last_rank: int) -> None:
    """Raises `MismatchError` if equally many metrics have led two ranks to different rates."""
    for left, right in combinations(states.values(), 2):
        epochs = left.summaries.keys() & right.summaries.keys()
        if left.learning_rates != right.learning_rates and any(
            left.summaries[epoch] != right.summaries[epoch] for epoch in epochs
        ):
            rates = {rank: state.learning_rates for rank, state in states.items()}
            raise MismatchError(
                f"ReduceLROnPlateau got a different metric on each rank, and set lr={rates}. All "
                f"ranks now have the rate of rank {last_rank}. Step it after join(), with a metric "
                'of all ranks: scheduler.step(nbdist.allreduce(loss, "mean")).'
            )
