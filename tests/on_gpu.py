"""Lets tests that were written for CPU tensors run on an accelerator's, under `pytest --device`."""

import sys

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_FACTORY_FUNCTIONS = [torch.arange, torch.empty, torch.eye, torch.full, torch.ones, torch.randint]
_FACTORY_FUNCTIONS += [torch.randn, torch.tensor, torch.zeros]
_INITIALIZERS = [torch.nn.init.kaiming_uniform_, torch.nn.init.normal_, torch.nn.init.uniform_]
_MIXING_FUNCTIONS = [
    torch.Tensor.mul,
    torch.Tensor.matmul,
    torch.Tensor.add,
    torch.Tensor.__getitem__,
]
_MIXING_FUNCTIONS += [functional.batch_norm, functional.cross_entropy, functional.linear]
# Never nbdist, whose device errors must surface.
_CALLER_MODULES = (
    "test_",
    "loops",
    "programs",
    "own_world_training",
    "__main__",
    "torch.nn.modules.",
)


class _DeviceFactoryMode(TorchFunctionMode):
    """Numbers are drawn on the CPU, so that they are those of an oracle there."""

    is_enabled = True

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in _INITIALIZERS:
            cpu_values = function(**kwargs | {"tensor": kwargs["tensor"].detach().cpu()})
            kwargs["tensor"].data.copy_(cpu_values)
            return kwargs["tensor"]
        frame = sys._getframe(1)
        if frame.f_code.co_name == "handle_torch_function":  # for a function written in Python
            frame = frame.f_back.f_back
        if not (
            self.is_enabled and frame.f_globals.get("__name__", "").startswith(_CALLER_MODULES)
        ):
            return function(*args, **kwargs)
        is_on_device = any(isinstance(arg, torch.Tensor) and not arg.is_cpu for arg in args)
        if function is torch.Tensor.clone or (is_on_device and function in _MIXING_FUNCTIONS):
            args = [_move_to_device(arg) for arg in args]  # such as data from the kernel
        result = function(*args, **kwargs)
        if function in _FACTORY_FUNCTIONS and not kwargs.get("device"):
            return _move_to_device(result.detach()).requires_grad_(result.requires_grad)
        return result


def _move_to_device(value):
    is_on_cpu = isinstance(value, torch.Tensor) and value.is_cpu
    return value.to(torch.accelerator.current_accelerator()) if is_on_cpu else value


_mode = _DeviceFactoryMode()


def enable_mode():
    """Enables the mode on this rank for the rest of its life."""
    torch.backends.cudnn.allow_tf32 = False
    _mode.__enter__()


def set_enabled(is_enabled):
    _mode.is_enabled = is_enabled
