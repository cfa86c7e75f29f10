"""The collectives of `reduce_loss`, which a rank also answers while it waits to average gradients.

If ranks accumulate different numbers of passes, one rank's averaging meets another's `reduce_loss`.
All see that mismatch and repeat the call of `reduce_loss`, in which the averaging ranks have no
items. These then try again, so steps without a mismatch cost nothing.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nbdist.collectives.group import Group
from nbdist.collectives.operands import Operand
from nbdist.collectives.reductions import allreduce_active_ranks
from nbdist.errors import MismatchError

AVERAGING_DESCRIPTION = "the averaging of gradients"
_TRAINING_DESCRIPTION = "reduce_loss()"
_EVALUATION_DESCRIPTION = "reduce_loss() without gradients"


class LossTotals(NamedTuple):
    """One rank's terms, or their sums over the ranks."""

    loss: float = 0
    item_count: float = 0
    graph_count: float = 0
    """The number of ranks whose loss has an autograd graph."""
    constant_count: float = 0
    """The number of ranks whose loss has none."""

    @property
    def lacks_some_graphs(self) -> bool:
        """If so, `exchange_optimizer_names` follows."""
        return bool(self.graph_count and self.constant_count)


def sum_losses(terms: LossTotals, is_training: bool, group: Group) -> LossTotals:
    """Sums `terms` over the ranks that are not in `join`. A collective."""
    description = _TRAINING_DESCRIPTION if is_training else _EVALUATION_DESCRIPTION

    def run_allreduce() -> LossTotals:
        operand = Operand(np.array(terms, np.float64), inplace=False)
        totals = allreduce_active_ranks(group, operand, "sum", False, lambda: description, "loss")
        return LossTotals(*totals.tolist())

    try:
        return run_allreduce()
    except MismatchError as error:
        if not _is_uneven_accumulation(error):
            raise
    return run_allreduce()


def exchange_optimizer_names(names: set[str], group: Group) -> set[str]:
    """Returns the union of `names` over the ranks that are not in `join`. A collective."""
    return names.union(*group.active_subgroup.exchange_objects(names, _TRAINING_DESCRIPTION))


def run_averaging_call[T](call: Callable[[], T], group: Group, allows_uneven_passes: bool) -> T:
    """Returns `call()`, after taking part in each `reduce_loss` that the peers call before it.

    `call` is a collective whose description starts with `AVERAGING_DESCRIPTION`.
    """
    while True:
        try:
            return call()
        except MismatchError as error:
            if not _is_uneven_accumulation(error):
                raise
        _contribute_empty_loss(group, allows_uneven_passes)


def _is_uneven_accumulation(error: MismatchError) -> bool:
    """Returns whether some ranks called `reduce_loss`, and all others were averaging gradients."""
    calls = {description.partition(" (")[0] for description in error.call_descriptions}
    return calls == {_TRAINING_DESCRIPTION, AVERAGING_DESCRIPTION}


def _contribute_empty_loss(group: Group, allows_uneven_passes: bool) -> None:
    if not allows_uneven_passes:
        error = ValueError(
            "reduce_loss needs equal numbers of passes on all ranks if "
            "average_aggregated_gradients=True. Remove that option, and divide the loss instead."
        )
        group.report_local_error(error)
        raise error
    if sum_losses(LossTotals(), True, group).lacks_some_graphs:
        exchange_optimizer_names(set(), group)
