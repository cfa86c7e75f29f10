"""Records a rank's resource use over time, as the differences between its activity totals."""

import functools
import time
import weakref
from array import array

from .activity import Activity, ActivityMeter
from .run import Run

SYSTEM_UNITS = {
    "cpu": "%",
    "memory": "bytes",
    "waiting": "%",
    "device load": "%",
    "device memory": "bytes",
}
"""By the name of a series."""
_INITIAL_INTERVAL_SECONDS = 1
_MAX_INTERVAL_SECONDS = 64
_SAMPLES_PER_DOUBLING = 100  # of the interval, so that 12 hours take about 1,200 samples

_sampled_totals: weakref.WeakKeyDictionary[Run, dict[int, Activity]] = weakref.WeakKeyDictionary()
"""By run and rank, the totals at the previous sample."""


def sample_activity(run: Run, rank: int, totals: Activity, *, has_waiting: bool = True) -> None:
    """Appends the means since the previous sample to the system series of `run`, if one is due."""
    totals_by_rank = _sampled_totals.setdefault(run, {})
    increment = totals.add_times(totals_by_rank.setdefault(rank, totals), -1)
    if increment.seconds < 0:  # another process now measures this rank
        totals_by_rank[rank] = totals
    if increment.seconds < _INITIAL_INTERVAL_SECONDS:
        return
    index = _get_next_index(run, rank)
    interval = _INITIAL_INTERVAL_SECONDS << index // _SAMPLES_PER_DOUBLING
    if increment.seconds < min(interval, _MAX_INTERVAL_SECONDS):
        return
    totals_by_rank[rank], timestamp = totals, time.time()
    to_percent = 100 / increment.seconds
    values = {"cpu": to_percent * increment.cpu, "memory": totals.memory}
    if has_waiting:
        values["waiting"] = min(to_percent * increment.waiting, 100)  # two threads may wait at once
    if totals.gpu_memory or ("device memory", rank) in run.system_points:
        values |= {"device load": to_percent * increment.gpu, "device memory": totals.gpu_memory}
    for name, value in values.items():
        run.append_points((name, rank), array("d", [index, timestamp, value]), "system")


def sample_process(run: Run, rank: int) -> None:
    """Like `sample_activity`, for a process without nbdist's collectives or an activity tracker."""
    sample_activity(run, rank, _get_process_meter().read_activity(), has_waiting=False)


@functools.cache
def _get_process_meter() -> ActivityMeter:
    return ActivityMeter(None)


def _get_next_index(run: Run, rank: int) -> int:
    points = run.system_points.get(key := ("cpu", rank))
    return int(points[-3] if points else run.previous_steps.get((key, "system"), -1)) + 1
