"""Measures the memory of this process together with its workers, such as a DataLoader's."""

import functools
import os
import time
from contextlib import suppress

import psutil

from nbdist.compat.multiprocessing_children import list_worker_pids

_MAX_CPU_FRACTION = 0.002  # for the workers, whose page tables the kernel has to walk

_get_process = functools.cache(psutil.Process)


class MemoryMeter:
    """A worker counts with its private pages only, since a fork shares the rest with its parent."""

    def __init__(self) -> None:
        self._own_bytes = self._worker_bytes = 0
        self._next_worker_time = 0.0

    def read_bytes(self) -> int:
        with suppress(OSError):  # the rank may be out of descriptors
            self._own_bytes = _get_process(os.getpid()).memory_info().rss
        if not (pids := list_worker_pids()):
            return self._own_bytes
        if time.monotonic() >= self._next_worker_time:
            start_time = time.thread_time()
            self._worker_bytes = sum(map(_read_private_bytes, pids))
            cost_seconds = time.thread_time() - start_time
            self._next_worker_time = time.monotonic() + cost_seconds / _MAX_CPU_FRACTION
        return self._own_bytes + self._worker_bytes


def _read_private_bytes(pid: int) -> int:
    with suppress(psutil.Error, OSError):  # it has exited
        return psutil.Process(pid).memory_full_info().uss
    return 0


memory_meter = MemoryMeter()
"""One for the process, so that the limit on its cost holds across jobs."""
