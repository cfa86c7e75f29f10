"""The algorithm "async"."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from nbdist.collectives import allreduce, allreduce_async, executor
from nbdist.collectives.group import Group
from nbdist.system.arguments import parse_integer
from nbdist.system.interrupts import InterruptGuard

from ..state import list_parameters
from .base import Algorithm, flatten_tensors, unflatten_into
from .exchanges import average_gradients


@dataclass(eq=False)
class Asynchronous(Algorithm):
    """Averages weights in background rounds, so that no rank waits for another.

    A round adds `mean(snapshots) - local snapshot` to the weights. That happens between steps, so
    forward and backward see the same weights. The class implements `executor.ContinuousTask`.

    Args:
        sync_interval_ms: The minimum time from applying one round to starting the next.
        warmup_steps: The number of initial steps on the exact mean gradient.
    """

    sync_interval_ms: float = 50
    warmup_steps: int = 0
    _pending_round: executor.Handle | None = field(init=False, repr=False)
    _final_rounds: executor.Handle | None = field(init=False, repr=False)

    @property
    def is_synchronous(self) -> bool:
        return self.steps < self.warmup_steps

    @property
    def has_background_task(self) -> bool:
        return self in executor.continuous_tasks

    def step(self, update: Callable[[], object]) -> None:
        self._ensure_task_registered()
        if self.is_synchronous:
            average_gradients(self.list_trainable_parameters(), self.peers)
            update()
            return
        update()
        if self._pending_round and self._pending_round.done():
            self._apply_pending_round()
        if not self._pending_round and time.monotonic() >= self._next_round_time:
            contribution = self._build_contribution(is_training=True)
            self._snapshot = contribution[0]
            self._pending_round = allreduce_async(contribution, "mean", group=self.peers)

    def _ensure_task_registered(self) -> None:
        if not self.has_background_task:
            self._parameters = list_parameters(self.optimizer)
            self._averaged_mask = np.array([p.requires_grad for p in self._parameters])
            self._next_round_time = 0.0
            executor.continuous_tasks[self] = self._task_order

    def _list_averaged_parameters(self) -> list[Tensor]:
        pairs = zip(self._parameters, self._averaged_mask, strict=True)
        return [parameter for parameter, is_averaged in pairs if is_averaged]

    def _build_contribution(self, is_training: bool) -> list[Any]:
        """Returns a snapshot, whether this rank needs another round, and that round's mask.

        Ranks may unfreeze a layer at different times, so they announce it one round ahead.
        """
        next_mask = self._averaged_mask | [p.requires_grad for p in self._parameters]
        needs_round = is_training or any(next_mask != self._averaged_mask)
        return [flatten_tensors(self._list_averaged_parameters()), needs_round, next_mask]

    def _apply_pending_round(self) -> None:
        if self._pending_round:
            mean, _, next_mask = self._pending_round.wait()
            with InterruptGuard():
                parameters = self._list_averaged_parameters()
                unflatten_into(flatten_tensors(parameters).add_(mean - self._snapshot), parameters)
                self._pending_round, self._averaged_mask = None, next_mask > 0
            self._next_round_time = time.monotonic() + self.sync_interval_ms / 1000

    def _run_final_rounds(self) -> None:
        """Takes part in rounds until no rank trains, so that the last gives all the mean."""
        self._apply_pending_round()
        needs_round = True
        while needs_round:
            contribution = self._build_contribution(is_training=False)
            mean, needs_round, next_mask = allreduce(contribution, "mean", group=self.peers)
            unflatten_into(mean, self._list_averaged_parameters())
            self._averaged_mask = next_mask > 0

    def stop_local_steps(self) -> None:
        self._ensure_task_registered()
        self._final_rounds = self._final_rounds or self.peers.submit_call(
            self._run_final_rounds, self._parameters[0].device
        )

    def finish_background_task(self) -> None:
        if self.has_background_task:
            self.stop_local_steps()
            if self._final_rounds:
                self._final_rounds.wait()
            self._final_rounds = None
            del executor.continuous_tasks[self]

    def abort_background_task(self) -> None:
        """Ends the task after a failed job. A completed round is applied, as peers may have."""
        if self._pending_round and not self._pending_round.error:
            self._apply_pending_round()
        self._pending_round = self._final_rounds = None

    def attach_optimizer(self, optimizer: Optimizer, group: Group) -> None:
        super().attach_optimizer(optimizer, group)
        self._pending_round = self._final_rounds = None
        # The first rank's clock, so that all ranks finish their tasks in the same order.
        self._task_order = group.exchange_objects(time.time(), "the start of async")[0]

    def check(self) -> None:
        parse_integer("warmup_steps", self.warmup_steps, 0)
        interval: object = self.sync_interval_ms
        if not isinstance(interval, Real) or not float(interval) >= 0:
            raise ValueError(f"sync_interval_ms must be a number >= 0, got {interval!r}")
