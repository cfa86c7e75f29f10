"""The host's NVIDIA GPUs and their load, through NVML, which needs neither torch nor CUDA."""

import os
from contextlib import suppress
from typing import NamedTuple

lazy import pynvml


class GpuUsage(NamedTuple):
    """Of a whole GPU, by all processes: used and total bytes, and the load from 0 to 1."""

    memory: int
    capacity: int
    load: float


def list_visible_gpus() -> list[str]:
    """The UUIDs of the GPUs that CUDA_VISIBLE_DEVICES selects."""
    uuids: list[str] = []
    with suppress(pynvml.NVMLError):  # there is no driver
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        uuids = list(map(pynvml.nvmlDeviceGetUUID, handles))
    if not uuids or (visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return uuids
    visible = []
    for entry in map(str.strip, visible_devices.split(",")):
        if entry.isdigit() and int(entry) < len(uuids):
            visible.append(uuids[int(entry)])
        elif entry.startswith(("GPU-", "MIG-")):
            visible.append(next((uuid for uuid in uuids if uuid.startswith(entry)), entry))
        else:  # CUDA also stops at an invalid entry
            break
    return visible


def get_rank_device(local_rank: int) -> tuple[str, str]:
    """The name of a rank's device, and its UUID if it is a GPU."""
    if not (gpus := list_visible_gpus()):
        return "cpu", ""
    return f"cuda:{local_rank % len(gpus)}", gpus[local_rank % len(gpus)]


def get_gpu_usage(uuid: str) -> GpuUsage | None:
    with suppress(pynvml.NVMLError):  # not every GPU reports it
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        return GpuUsage(
            memory.used, memory.total, pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
        )
    return None
