"""Private names of torch's accelerators. This module does not import torch."""

from collections.abc import Callable
from typing import Any

from nbdist.system import accelerator
from nbdist.system.import_hook import call_after_import
from nbdist.system.method_hooks import call_before_method


def call_on_accelerator_init(callback: Callable[[], None]) -> None:
    """Runs `callback` when torch initializes its accelerator, unless it already has.

    No public hook exists. A device mesh would first select the device whose index is `LOCAL_RANK`,
    which does not exist where ranks share one.
    """

    def is_pending() -> bool:
        return bool(accelerator.get_device_type()) and not accelerator.is_initialized()

    def queue_callback(_torch: object) -> None:
        if is_pending():
            accelerator.get_device_module()._lazy_call(callback)

    def prepare_mesh(mesh: Any) -> None:
        if mesh.device_type == accelerator.get_device_type() and is_pending():
            callback()

    call_after_import("torch", queue_callback)
    call_before_method(
        "torch.distributed.device_mesh:DeviceMesh._setup_world_group_and_device", prepare_mesh
    )
