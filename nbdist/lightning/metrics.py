"""Combines the ranks' values of `LightningModule.log`, and forwards them to `nbdist.log`."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torchmetrics import Metric

from nbdist.collectives import allgather_object
from nbdist.compat.lightning_results import LoggedMetric, get_results, read_metric, write_metric
from nbdist.tracking import log

from .attributes import list_attributes


def log_metrics(metrics: Mapping[str, Any], step: int) -> None:
    """As in Lightning, a metric named "step" overrides `step`. "epoch" is not recorded."""
    values = {name: value for name, value in metrics.items() if name not in ("step", "epoch")}
    if values:
        log(values, step=int(metrics.get("step", step)))


@dataclass
class LogCall:
    """The circumstances of a metric's last `self.log` on a rank."""

    sample_count: int
    """This rank's samples in the step, or, outside a step, in the epoch."""
    is_in_step: bool
    is_expected_equal: bool
    """Whether the value is meant to be computed from all ranks' outputs."""
    is_partial: bool
    """Whether the value covers only this rank's samples, even if it equals the other ranks'."""
    is_step_combined: bool = False


class MetricReducer:
    """Makes the metrics of training, or of evaluation, those of all ranks' samples."""

    def __init__(self, trainer: Trainer, is_training: bool) -> None:
        self.calls: dict[str, LogCall] = {}
        self._trainer = trainer
        self._is_training = is_training

    def synchronize_metrics(self) -> None:
        """Overwrites the metrics with their combination, in one collective. It is idempotent."""
        results = get_results(self._trainer, self._is_training)
        own_metrics = {
            key: (metric, call)
            for key, call in self.calls.items()
            if (metric := read_metric(results, key))
        }
        entries_by_key = defaultdict(list)
        for metrics in allgather_object(own_metrics):
            for key, entry in metrics.items():
                entries_by_key[key].append(entry)
        for key, entries in entries_by_key.items():
            _warn_of_unequal_values(entries)
            write_metric(self._trainer, results, key, _combine_metric(entries))
        for call in self.calls.values():
            call.is_step_combined = True


def _warn_of_unequal_values(entries: Sequence[tuple[LoggedMetric, LogCall]]) -> None:
    """It is no error, since a duration or a memory size differs too."""
    values = [metric.epoch_value for metric, call in entries if call.is_expected_equal]
    first, *others = [value for value in values if value is not None] or [torch.empty(0)]
    if not all(first.allclose(other, equal_nan=True) for other in others):
        warnings.warn(
            f"{entries[0][0].meta.name!r} was logged outside a step with values that differ by "
            "rank, so it combines the ranks' scores instead of scoring all samples. Collect "
            "outputs in a list attribute of the model or a callback, or in a torchmetrics metric. "
            "If the combination is intended, pass sync_dist=True.",
            stacklevel=1,
        )


def _combine_metric(entries: Sequence[tuple[LoggedMetric, LogCall]]) -> LoggedMetric:
    first, first_call = entries[0]
    epoch_values = [
        (metric.epoch_value, metric.epoch_weight if call.is_in_step else call.sample_count)
        for metric, call in entries
        if metric.epoch_value is not None
    ]
    step_values = [
        (metric.step_value, call.sample_count)
        for metric, call in entries
        if metric.step_value is not None and not call.is_step_combined
    ]
    return replace(
        first,
        epoch_value=_reduce_values(epoch_values, first.reduction, first_call.is_partial),
        step_value=_reduce_values(step_values, first.reduction, first_call.is_partial),
    )


def _reduce_values(
    weighted_values: Sequence[tuple[Tensor, float]], reduction: str, is_partial: bool
) -> Tensor | None:
    """Values of weight 0 come from ranks without samples, and count only if all do."""
    if not weighted_values:
        return None
    counted = [pair for pair in weighted_values if pair[1]] or [(weighted_values[0][0], 1)]
    values = torch.stack([value for value, _ in counted])
    if (values == values[0]).all() and not (is_partial and reduction == "sum"):
        return values[0]
    if reduction != "mean":
        reduced: Tensor = getattr(values, reduction)()
        return reduced
    weights = values.new_tensor([weight for _, weight in counted])
    return values @ (weights / weights.sum())


@contextmanager
def discard_metric_updates(owners: Sequence[object]) -> Iterator[None]:
    """Undoes a padding step's updates of torchmetrics, which combine their ranks' states."""
    candidates = [*owners, *(value for _, value in list_attributes(owners))]
    metrics = {
        id(module): module
        for candidate in candidates
        if isinstance(candidate, nn.Module)
        for module in candidate.modules()
        if isinstance(module, Metric)
    }
    saved: list[tuple[Metric, str, Any, Any]] = [
        (metric, name, state, state.clone() if isinstance(state, Tensor) else len(state))
        for metric in metrics.values()
        for name, state in metric.metric_state.items()
    ]
    yield
    for metric, name, state, previous in saved:
        if isinstance(previous, Tensor):
            if not state.equal(previous):  # in place, since a MetricCollection's members share it
                state.copy_(previous)
            setattr(metric, name, state)
        else:  # emptied, not removed: gathering needs their dtype
            items = getattr(metric, name)
            items[previous:] = [torch.atleast_1d(item)[:0] for item in items[previous:]]
