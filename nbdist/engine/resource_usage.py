"""Measures a rank's memory and GPU from another process on its host."""

from contextlib import suppress

import psutil

from nbdist.protocol.hosts import ResourceUsage
from nbdist.system.gpus import get_gpu_usage


def measure_resource_usage(pid: int, gpu_uuid: str) -> ResourceUsage:
    """`gpu_uuid` is empty for a rank without a GPU."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        return ResourceUsage(
            process.memory_info().rss,
            get_gpu_usage(gpu_uuid) if gpu_uuid else None,
            process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP),
        )
    return ResourceUsage()
