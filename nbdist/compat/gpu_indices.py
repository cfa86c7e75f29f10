"""Patches the calls in which a local rank is used as a GPU's index."""

from collections.abc import Callable, Iterable
from typing import Any

lazy import torch

from nbdist.system.accelerator import get_device_module
from nbdist.system.import_hook import call_after_import
from nbdist.system.method_hooks import wrap_attribute, wrap_method

_LIGHTNING_PACKAGES = "lightning.pytorch", "lightning.fabric", "pytorch_lightning"


def redirect_device_arguments(redirect: Callable[[Any], Any]) -> None:
    """Makes torch, Accelerate and Lightning select `redirect(device)` in place of `device`.

    `device` is an index, a string, a `torch.device` or None.
    """

    def set_device(original: Any, device: Any) -> None:
        original(redirect(device))

    def construct_ddp(
        original: Any,
        /,
        model: Any,
        module: Any,
        device_ids: Any = None,
        output_device: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        device_ids = device_ids and list(map(redirect, device_ids))
        original(model, module, device_ids, redirect(output_device), *args, **kwargs)

    def set_accelerate_device(original: Any, state: Any) -> None:
        original(state)
        state.device = redirect(state.device)

    def patch_lightning(module: Any) -> None:
        original = module.CUDAAccelerator.get_parallel_devices
        module.CUDAAccelerator.get_parallel_devices = staticmethod(
            lambda devices: list(map(redirect, original(devices)))
        )

    def select_nccl_device(original: Any, options: Any) -> Any:
        if (device := redirect(original(options))) and options.process_group:
            options.process_group.bound_device_id = device
        return device

    def create_group(original: Any, /, *args: Any, device_id: Any = None, **kwargs: Any) -> Any:
        return original(*args, device_id=redirect(device_id), **kwargs)

    c10d = torch.distributed.distributed_c10d
    wrap_attribute(c10d, "_new_process_group_helper", create_group)
    wrap_attribute(get_device_module(), "set_device", set_device)
    wrap_attribute(torch.accelerator, "set_device_index", set_device)
    wrap_attribute(c10d, "_nccl2_device", select_nccl_device)
    wrap_method("torch.nn.parallel.distributed:DistributedDataParallel.__init__", construct_ddp)
    wrap_method("accelerate.state:PartialState.set_device", set_accelerate_device)
    for package in _LIGHTNING_PACKAGES:
        call_after_import(f"{package}.accelerators.cuda", patch_lightning)


def call_on_parameter_placement(callback: Callable[[Iterable[Any]], object]) -> None:
    """Calls `callback(parameters)` after a module has moved them, or an optimizer has got them."""

    def convert_module(original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(module, *args, **kwargs)
        callback(module.parameters(recurse=False))
        return result

    def add_group(original: Any, /, optimizer: Any, param_group: Any) -> None:
        original(optimizer, param_group)
        callback(optimizer.param_groups[-1]["params"])

    wrap_method("torch.nn.modules.module:Module._apply", convert_module)
    wrap_method("torch.optim.optimizer:Optimizer.add_param_group", add_group)
