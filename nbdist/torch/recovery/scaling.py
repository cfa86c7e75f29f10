"""Keeps the ranks' GradScalers equal, since each unscales the same averaged gradients."""

import weakref
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from nbdist.collectives import allreduce
from nbdist.collectives.group import Group
from nbdist.compat.torch import discard_scaler_step, mark_scaler_overflow

# The entries of `GradScaler.state_dict()` that change during training.
_SCALE_KEY = "scale"
_GROWTH_TRACKER_KEY = "_growth_tracker"


class GradScalerSynchronizer:
    """Synchronizes the GradScaler, if any, that last stepped one optimizer."""

    def __init__(self) -> None:
        self._scaler: Callable[[], GradScaler | None] = lambda: None
        self._optimizer_id = 0
        self._pending_state: dict[str, float] | None = None
        """A broadcast scale, kept until this rank's first step identifies its scaler."""

    def register_scaler(self, scaler: GradScaler, optimizer: object) -> None:
        """Called before `scaler` unscales the gradients of `optimizer`."""
        self._scaler, self._optimizer_id = weakref.ref(scaler), id(optimizer)
        if self._pending_state:
            self._load_pending_state()

    def propagate_overflow(self, parameters: list[Tensor], group: Group) -> None:
        """Makes all ranks skip the step if any rank's local gradients overflow. A collective."""
        gradients = [p.grad for p in parameters if p.grad is not None]
        has_overflow = not all(gradient.isfinite().all() for gradient in gradients)
        if allreduce(has_overflow, "max", group=group) and gradients:
            gradients[0].fill_(torch.inf)
            if scaler := self._scaler():  # `unscale_` may have checked the gradients already
                mark_scaler_overflow(scaler, self._optimizer_id)

    def discard_incomplete_step(self) -> None:
        """After an interrupted step, the scaler would treat the next gradients as unscaled."""
        if scaler := self._scaler():
            discard_scaler_step(scaler, self._optimizer_id)

    def broadcast_scale(self, root: int, group: Group) -> None:
        """Gives all ranks the scale and growth tracker of `root`, if it has a scaler."""
        contribution, scaler = np.full(2, -np.inf), self._scaler()
        if group.host.rank == root and scaler:
            state = scaler.state_dict()
            contribution[:] = state[_SCALE_KEY], state[_GROWTH_TRACKER_KEY]
        scale, growth_tracker = allreduce(contribution, "max", group=group).tolist()
        self._pending_state = None
        if scale > -np.inf:
            self._pending_state = {_SCALE_KEY: scale, _GROWTH_TRACKER_KEY: int(growth_tracker)}
            self._load_pending_state()

    def _load_pending_state(self) -> None:
        if self._pending_state and (scaler := self._scaler()):
            scaler.load_state_dict(scaler.state_dict() | self._pending_state)
            self._pending_state = None
