"""torch's process-wide settings and random generators, as a record that can be applied again."""

import functools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

lazy import torch

from . import accelerator


@dataclass(frozen=True)
class TorchSettings:
    """The settings and the generators' states at one moment."""

    values: dict[str, Any]
    cpu_generator_state: Any
    device_generator_state: Any
    """None until the accelerator is initialized. A tensor annotation would import torch."""

    @classmethod
    def capture_state(cls) -> TorchSettings:
        values = {}
        for name, (get_value, _) in _get_accessors().items():
            with suppress(RuntimeError):  # the precision has been set through `fp32_precision`
                values[name] = get_value()
        return cls(values, torch.get_rng_state(), accelerator.get_generator_state())

    def restore_settings(self) -> None:
        for name, value in self.values.items():
            get_value, set_value = _get_accessors()[name]
            with suppress(RuntimeError):  # as in `capture_state`
                if get_value() == value:
                    continue
            set_value(value)

    def restore_generators(self) -> None:
        torch.set_rng_state(self.cpu_generator_state)
        if self.device_generator_state is None:
            accelerator.seed_generators(torch.initial_seed())
        else:
            accelerator.set_generator_state(self.device_generator_state)


@functools.cache
def _get_accessors() -> dict[str, tuple[Callable[[], Any], Callable[[Any], object]]]:
    """Returns the getter and setter of each setting."""
    cudnn = torch.backends.cudnn
    return {
        "default_dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "default_device": (torch.get_default_device, torch.set_default_device),
        "thread_count": (torch.get_num_threads, torch.set_num_threads),
        "is_grad_enabled": (torch.is_grad_enabled, torch.set_grad_enabled),
        "is_anomaly_enabled": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        "deterministic": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        "precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        **{
            f"cudnn.{name}": (partial(getattr, cudnn, name), partial(setattr, cudnn, name))
            for name in ("enabled", "benchmark", "deterministic", "allow_tf32")
        },
    }
