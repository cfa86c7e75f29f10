"""Keeps a job with its own world on its ranks' GPUs, although its local ranks begin at 0.

A running process's devices cannot be renumbered. So a call that selects the GPU of a local rank
selects the rank's own, and parameters that an explicit index has put on another one are an error.
"""

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

lazy import torch

from nbdist.collectives.world import get_world
from nbdist.compat import gpu_indices
from nbdist.errors import NbdistError
from nbdist.system import accelerator

_gpu_by_index: dict[int, int] = {}
"""The rank's own GPU, by each other index that is a local rank of the current job."""


@contextmanager
def keep_own_gpu() -> Iterator[None]:
    """A world scope. It patches nothing until a rank's GPU differs from its local rank's."""
    if accelerator.has_devices() and (gpu_count := accelerator.count_devices()):
        world = get_world()
        own_index = world.host.launch_local_rank % gpu_count
        if own_index != world.local_rank % gpu_count:
            _install_patches()
            _gpu_by_index.update({i: own_index for i in range(world.local_size) if i != own_index})
    try:
        yield
    finally:
        _gpu_by_index.clear()


@functools.cache
def _install_patches() -> None:
    gpu_indices.redirect_device_arguments(_redirect_device)
    gpu_indices.call_on_parameter_placement(_require_own_gpu)


def _redirect_device(device: Any) -> Any:
    if isinstance(device, int):
        return _gpu_by_index.get(device, device)
    parsed = torch.device(device) if isinstance(device, str | torch.device) else None
    if parsed and accelerator.is_accelerator(parsed) and parsed.index in _gpu_by_index:
        return torch.device(parsed.type, _gpu_by_index[parsed.index])
    return device


def _require_own_gpu(parameters: Iterable[Any]) -> None:
    for device in {parameter.device for parameter in parameters} if _gpu_by_index else ():
        if (own_device := _redirect_device(device)) != device:
            raise NbdistError(
                f"a parameter is on {device}, but this rank's GPU is {own_device}. Local ranks "
                f"begin at 0 in each trial or task, so all of them would share {device}. "
                f'Use nbdist.torch.device(), or "{device.type}" without an index.'
            )
