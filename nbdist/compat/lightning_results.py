"""Reads and overwrites what `self.log` has accumulated, which Lightning keeps private.

Lightning's own `sync_dist` weights ranks equally in a step, counts padding, and pairs metrics by
the order in which each rank first logged them.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultMetric, _Sync

from nbdist.system.method_hooks import wrap_attribute


@dataclass
class LoggedMetric:
    """One name's accumulator in one hook, as of now."""

    meta: Any
    """Lightning's record of the arguments of `self.log`."""
    epoch_value: torch.Tensor | None
    epoch_weight: float
    """The sum of the batch sizes behind a mean."""
    step_value: torch.Tensor | None

    @property
    def reduction(self) -> str:
        """One of "mean", "sum", "max" and "min"."""
        return str(self.meta.reduce_fx.__name__)


def install_log_hook(
    hooks: ExitStack, trainer: Any, on_log: Callable[[str, bool, bool], bool]
) -> None:
    """Disables Lightning's synchronization of the tensors that all ranks log.

    `on_log(key, sync_dist, on_step)` is called for each, and returns whether the value counts.
    """
    sync_dist = False

    def log(original: Any, *args: Any, **options: Any) -> None:
        nonlocal sync_dist
        sync_dist = options["sync_dist"]
        if options["sync_dist_group"] is None:
            # With sync_dist=False, Lightning would advise to set it.
            options |= {"sync_dist": True, "sync_dist_fn": _Sync.no_op}
        original(*args, **options)

    def update_metrics(original: Any, key: str, value: Any, batch_size: int) -> None:
        metric = original.__self__[key]
        sync = metric.meta.sync
        is_shared = metric.is_tensor and not sync.rank_zero_only and sync.group is None
        is_discarded = is_shared and not on_log(key, sync_dist, metric.meta.on_step)
        previous = metric.metric_state if is_discarded else None
        original(key, value, batch_size)
        if previous:
            vars(metric).update(previous)

    epoch_loop = trainer.fit_loop.epoch_loop
    for loop in epoch_loop, epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop:
        wrap_attribute(loop._results, "log", log, hooks)
        wrap_attribute(loop._results, "update_metrics", update_metrics, hooks)


def get_results(trainer: Any, is_training: bool) -> Any:
    """The accumulators of the training loop, or else of the active loop."""
    return trainer.fit_loop.epoch_loop._results if is_training else trainer._results


def read_metric(results: Any, key: str) -> LoggedMetric | None:
    """Returns this rank's state of `key`, or None if it has none."""
    metric = results.get(key)
    if metric is None or metric.has_reset:
        return None
    meta, weight = metric.meta, float(getattr(metric, "cumulated_batch_size", 1))
    return LoggedMetric(
        meta,
        epoch_value=(metric.value / weight).detach() if meta.on_epoch else None,
        epoch_weight=weight,
        step_value=None if metric._forward_cache is None else metric._forward_cache.detach(),
    )


def write_metric(trainer: Any, results: Any, key: str, combined: LoggedMetric) -> None:
    """Sets the results that Lightning reads. The rank's own accumulator stays as it is."""
    if key not in results:
        results[key] = _ResultMetric(combined.meta, True).to(trainer.strategy.root_device)
    metric = results[key]
    metric.has_reset = False
    if combined.epoch_value is not None:
        metric._computed = combined.epoch_value
    if combined.step_value is not None:
        metric._forward_cache = combined.step_value
        if results.training:
            names = results._forked_name(metric, True)
            trainer._logger_connector._callback_metrics |= dict.fromkeys(names, combined.step_value)
