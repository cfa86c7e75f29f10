"""How a rank spends its time, and which ranks are stragglers."""

import statistics
import threading
import time
from collections.abc import Mapping
from typing import NamedTuple

lazy import torch

from nbdist.core import RankStateTable
from nbdist.system import accelerator
from nbdist.system.gpus import get_gpu_usage
from nbdist.system.import_hook import call_after_import

from .process_memory import memory_meter

_MIN_EXCESS_SECONDS = 0.2  # less is start-up noise
_MIN_EXCESS_FRACTION = 0.15  # of the straggler's computing time

_torch_import = threading.Event()
"""Set when it has finished. Until then, a use of torch would block the measuring thread."""
call_after_import("torch", lambda _: _torch_import.set())


class Activity(NamedTuple):
    """A rank's resource use over some period. The store holds the fields in this order."""

    seconds: float = 0.0
    waiting: float = 0.0
    """Seconds in collectives, waiting for peers."""
    cpu: float = 0.0
    """Seconds of processor time, over all threads."""
    memory: int = 0
    """Resident bytes, with those of its workers, at the last reading."""
    state: str = "computing"
    gpu: float = 0.0
    """Seconds for which the rank's GPU was busy, for any process."""
    gpu_memory: int = 0
    """The bytes that torch held on it, at the last reading."""

    @property
    def computing(self) -> float:
        return self.seconds - self.waiting

    def add_times(self, other: Activity, factor: float = 1) -> Activity:
        """A copy with `factor` times the durations of `other` added."""
        return self._replace(
            seconds=self.seconds + factor * other.seconds,
            waiting=self.waiting + factor * other.waiting,
            cpu=self.cpu + factor * other.cpu,
            gpu=self.gpu + factor * other.gpu,
        )


class ActivityMeter:
    """Measures this rank's activity since the meter's creation. Waits need a `state_table`."""

    def __init__(self, state_table: RankStateTable | None) -> None:
        self._state_table = state_table
        self._initial_totals = self._previous_totals = self._read_totals()
        self._gpu_seconds = 0.0

    def read_activity(self) -> Activity:
        totals = self._read_totals()
        increment, self._previous_totals = totals.add_times(self._previous_totals, -1), totals
        activity = totals.add_times(self._initial_totals, -1)
        load, gpu_memory = _read_gpu_usage()
        self._gpu_seconds += load * increment.seconds
        return activity._replace(
            gpu=self._gpu_seconds,
            gpu_memory=gpu_memory,
            waiting=min(activity.waiting, activity.seconds),  # two threads may wait at once
            memory=memory_meter.read_bytes(),
            state="waiting" if increment.waiting > increment.computing else "computing",
        )

    def _read_totals(self) -> Activity:
        wait_seconds = self._state_table.wait_seconds if self._state_table else 0
        return Activity(time.monotonic(), wait_seconds, time.process_time())


def _read_gpu_usage() -> tuple[float, int]:
    """The load of the GPU on which this rank has reserved most memory, and those bytes."""
    if not (_torch_import.is_set() and accelerator.is_initialized()):
        return 0, 0
    indices = range(accelerator.count_devices())
    memory, index = max((torch.accelerator.memory_reserved(i), i) for i in indices)
    usage = get_gpu_usage(f"GPU-{accelerator.get_device_uuid(index)}") if memory else None
    return usage.load if usage else 0, memory


def find_stragglers(activity: Mapping[int, Activity]) -> list[int]:
    """The ranks that computed for clearly longer than the faster half did, slowest first."""
    if len(activity) < 2:
        return []
    seconds = {rank: rank_activity.computing for rank, rank_activity in sorted(activity.items())}
    # The median of all ranks would be a straggler's own time if half of them are slow.
    baseline = statistics.median(sorted(seconds.values())[: len(seconds) // 2])
    return [
        rank
        for rank in sorted(seconds, key=seconds.__getitem__, reverse=True)
        if seconds[rank] - baseline > max(_MIN_EXCESS_SECONDS, _MIN_EXCESS_FRACTION * seconds[rank])
    ]
