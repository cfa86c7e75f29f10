"""The algorithm "qadam"."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nbdist.system.arguments import parse_integer

from .base import Algorithm, flatten_tensors, unflatten_into
from .exchanges import average_gradients, fill_missing_gradients
from .quantisation import quantised_mean

# A key in the optimizer's state, so that it is saved and moved between devices with that.
_DENOMINATOR_KEY = "qadam_denominator"
# Adam's steps stay about this small by themselves, but not with a frozen second moment.
_MAX_STEP_LEARNING_RATES = 3


@dataclass
class QAdam(Algorithm):
    """Adam that, after a warm-up, freezes its second moment and averages momenta in 8 bits.

    Args:
        warmup_steps: The number of initial steps of plain Adam on the exact mean gradient.
        hierarchical: See `Algorithm.hierarchical`.
    """

    weights_agree = True
    warmup_steps: int = 100
    hierarchical: bool | None = None

    def step(self, update: Callable[[], object]) -> None:
        if self.steps < self.warmup_steps:
            for state in self.optimizer.state.values():
                state.pop(_DENOMINATOR_KEY, None)
            average_gradients(self.list_trainable_parameters(), self.group)
            update()
        else:
            # The optimizer's step hooks run around this update too.
            run_with_hooks = torch.optim.Optimizer.profile_hook_step(lambda _: self._apply_update())
            run_with_hooks(self.get_optimizer())

    def _apply_update(self) -> None:
        states = self.optimizer.state
        param_groups = {p: group for group in self.optimizer.param_groups for p in group["params"]}
        used_parameters = fill_missing_gradients(self.list_trainable_parameters(), self.group)
        with torch.no_grad():
            if not all(_DENOMINATOR_KEY in states[p] for p in used_parameters):
                self._freeze_denominators(param_groups)
            momenta = [self._update_momentum(p, param_groups[p]) for p in used_parameters]
            if self.peers.size > 1 and used_parameters:
                flat = flatten_tensors(momenta)
                average = partial(quantised_mean, group=self.peers, weight=self.peer_weight)
                self.apply_on_peers(average, flat)
                unflatten_into(flat, momenta)
            for p, momentum in zip(used_parameters, momenta, strict=True):
                bias_correction = 1 - param_groups[p]["betas"][0] ** float(states[p]["step"])
                direction = (momentum / states[p][_DENOMINATOR_KEY]).div_(bias_correction)
                direction.clamp_(-_MAX_STEP_LEARNING_RATES, _MAX_STEP_LEARNING_RATES)
                p.sub_(direction, alpha=float(param_groups[p]["lr"]))

    def _update_momentum(self, parameter: Tensor, param_group: dict[str, Any]) -> Tensor:
        """Applies weight decay as the optimizer would, and returns the updated momentum."""
        state, gradient = self.optimizer.state[parameter], parameter.grad
        weight_decay = param_group["weight_decay"]
        if param_group.get("decoupled_weight_decay", isinstance(self.optimizer, torch.optim.AdamW)):
            parameter.mul_(1 - param_group["lr"] * weight_decay)
        elif weight_decay:
            gradient = gradient + weight_decay * parameter
        state["step"] += 1
        momentum: Tensor = state["exp_avg"].lerp_(gradient, 1 - param_group["betas"][0])
        return momentum

    def _freeze_denominators(self, param_groups: dict[Tensor, dict[str, Any]]) -> None:
        """Stores Adam's current denominators. A weight without a gradient so far gets the mean."""
        states, denominators = self.optimizer.state, {}
        for p in self.list_trainable_parameters():
            if not (state := states[p]):
                state.update(step=torch.tensor(0.0), exp_avg=p * 0, exp_avg_sq=p * 0)
            bias_correction = 1 - param_groups[p]["betas"][1] ** max(1, float(state["step"]))
            denominators[p] = (state["exp_avg_sq"] / bias_correction).sqrt()
        frozen = [state[_DENOMINATOR_KEY] for state in states.values() if _DENOMINATOR_KEY in state]
        mean = flatten_tensors(frozen or list(denominators.values())).mean().item()
        for p, denominator in denominators.items():
            nonzero = denominator.where(denominator > 0, mean)
            states[p].setdefault(_DENOMINATOR_KEY, nonzero + param_groups[p]["eps"])

    def check(self) -> None:
        parse_integer("warmup_steps", self.warmup_steps, 1)
        if not isinstance(self.optimizer, torch.optim.Adam | torch.optim.AdamW):
            name = self.optimizer.__class__.__name__  # `type` would give the weak proxy's
            raise ValueError(f"optimizer must be Adam or AdamW, got {name}")
        for option in "amsgrad", "maximize":
            if any(param_group[option] for param_group in self.optimizer.param_groups):
                raise ValueError(f"Adam's {option}=True is not supported")
