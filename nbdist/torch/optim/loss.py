"""`reduce_loss`, the mean of a loss over the items of all ranks."""

import math
from typing import SupportsFloat

import torch
from torch import Tensor

from nbdist.collectives.group import Group
from nbdist.collectives.world import get_world

from ..padding import current_step
from .joining import iterate_join_handlers
from .loss_totals import LossTotals, exchange_optimizer_names, sum_losses


def reduce_loss(
    loss_sum: Tensor | float, count: Tensor | float, *, group: Group | None = None
) -> Tensor:
    """Returns the mean loss over the items of all ranks, whose counts may differ. A collective.

    After `backward()` on the result, averaged gradients are those of one process on all items. A
    rank that is in `join`, or has finished the passes of this step, counts as having no items.

    Args:
        loss_sum: The sum of the losses of this rank's items, such as tokens or episodes. Without
            items, it may be a plain 0.
        count: The number of those items, or the sum of their weights.
        group: The ranks that train together. By default, all.

    Returns:
        A scalar that is equal on all ranks. If no rank has an item, it is NaN with a gradient of
        zero, as in `cross_entropy`.

    Example:
        >>> loss_sum = F.cross_entropy(logits, targets, ignore_index=-100, reduction="sum")
        >>> loss = reduce_loss(loss_sum, (targets != -100).sum())
        >>> loss.backward()
    """
    group = group or get_world()
    local_loss, local_count = group.validate_arguments(lambda: _convert_arguments(loss_sum, count))
    loss = torch.as_tensor(loss_sum).reshape(())
    has_graph = loss.requires_grad
    current_step.has_reduced_loss |= has_graph
    if current_step.is_padding:
        loss, count, local_loss, local_count = loss * 0, 0, 0, 0
    totals = sum_losses(
        LossTotals(local_loss, local_count, has_graph, not has_graph),
        torch.is_grad_enabled() and (has_graph or not local_count),
        group,
    )
    mean = totals.loss / totals.item_count if totals.item_count else math.nan
    # Later passes are scaled for the ranks that are active now, so earlier ones must be too.
    for handler in iterate_join_handlers(group):
        handler.merge_before_pass()
    if not has_graph:
        loss = torch.zeros_like(loss, dtype=loss.dtype if loss.is_floating_point() else torch.float)
        loss.requires_grad_(bool(totals.graph_count) or not totals.item_count)
    if isinstance(count, Tensor) and count.requires_grad:
        loss = loss - mean * count.reshape(())
    # The rank count cancels the division in the averaging of gradients.
    result = loss * (group.active_subgroup.size / totals.item_count if totals.item_count else 0.0)
    result.detach().fill_(mean)
    if totals.lacks_some_graphs:
        _share_backward_pass(result, has_graph, group)
    return result


def _convert_arguments(loss_sum: Tensor | float, count: Tensor | float) -> tuple[float, float]:
    loss_value, count_value = _convert_scalar("loss_sum", loss_sum), _convert_scalar("count", count)
    if not 0 <= count_value < math.inf:
        raise ValueError(f"count must be a finite number >= 0, got {count_value}")
    # The mean of no items, multiplied by their count, is NaN.
    return 0.0 if math.isnan(loss_value) and not count_value else loss_value, count_value


def _convert_scalar(name: str, value: Tensor | float) -> float:
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ValueError(f"{name} must be a scalar, got shape {list(value.shape)}. Pass its sum().")
    if not isinstance(value, SupportsFloat):
        raise TypeError(f"{name} must be a number or a tensor, got {type(value).__name__}")
    return float(value.detach() if isinstance(value, Tensor) else value)


def _share_backward_pass(result: Tensor, has_graph: bool, group: Group) -> None:
    """Makes `backward()` on a rank without a graph reach the optimizers that its peers reach."""
    managers = {each.name: each.averager.hook_manager for each in iterate_join_handlers(group)}
    leaves = _find_leaves(result) if has_graph else []
    reached = {name for name, each in managers.items() if any(map(each.receives_gradient, leaves))}
    names = exchange_optimizer_names(reached, group)

    def report_pass(_: Tensor) -> None:
        for name in names:
            managers[name].handle_gradient(None)

    if result.requires_grad and not has_graph:
        result.register_hook(report_pass)


def _find_leaves(tensor: Tensor) -> list[Tensor]:
    nodes, pending = set(), [tensor.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [child for child, _ in node.next_functions]
    return [node.variable for node in nodes if hasattr(node, "variable")]
