"""Compares `map`, `scatter` and `gather` with ipyparallel's, on 2 ranks."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import ipyparallel
import numpy as np

import nbdist

from .report import format_number, print_table

RANK_COUNT = 2


def measure_seconds(function: Callable[[], object], repeat_count: int) -> float:
    times = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        function()
        times.append(time.perf_counter() - start_time)
    return statistics.median(times)


def compare_maps(
    cluster: nbdist.Cluster,
    view: Any,
    function: Callable[[Any], object],
    items: Sequence[float],
    chunk_sizes: Sequence[int],
    repeat_count: int,
) -> tuple[float, float, int]:
    """Returns nbdist's seconds, and ipyparallel's seconds at its best chunk size, and that size."""
    seconds = measure_seconds(partial(cluster.map, function, items), repeat_count)
    map_items = partial(view.map, function, items, block=True)
    baselines = [
        (measure_seconds(partial(map_items, chunksize=n), repeat_count), n) for n in chunk_sizes
    ]
    return seconds, *min(baselines)


def format_times(seconds: float, baseline_seconds: float) -> list[str]:
    times = format_number(1000 * seconds), format_number(1000 * baseline_seconds)
    return [*times, f"{baseline_seconds / seconds:.2f}x"]


def main(scale: float = 1) -> None:
    generator = random.Random(0)
    uneven = [scale * generator.expovariate(40) for _ in range(200)]
    workloads = {
        "200 uneven items": uneven,
        "… the shortest first": sorted(uneven),
        "190 trivial items, then 10 long ones": [0] * 190 + [0.3 * scale] * 10,
    }
    engines = ipyparallel.Cluster(engines="mpi", n=RANK_COUNT, log_level=40)
    with nbdist.Cluster(RANK_COUNT) as cluster, engines as client:
        view = client.load_balanced_view()
        *times, size = compare_maps(
            cluster, view, lambda x: x * x, list(range(10_000)), [500, 2500, 5000, 10_000], 7
        )
        rows = [["10,000 trivial items", *format_times(*times), str(size), "", ""]]
        for name, items in workloads.items():
            *times, size = compare_maps(cluster, view, time.sleep, items, [1, 2, 5], 1)
            perfect_seconds = sum(items) / RANK_COUNT
            balance = format_number(1000 * perfect_seconds), f"{times[0] / perfect_seconds - 1:.1%}"
            rows.append([name, *format_times(*times), str(size), *balance])
        header = ["", "nbdist", "ipyparallel", "ratio"]
        print_table("map, in ms", [*header, "its chunk size", "perfect balance", "excess"], rows)

        array = np.ones(int(scale * 2**23))
        calls = {
            "scatter": (partial(cluster.scatter, x=array), partial(client[:].scatter, "x", array)),
            "gather": (partial(cluster.gather, "x"), partial(client[:].gather, "x")),
        }
        rows = [
            [
                name,
                *format_times(*(measure_seconds(f, 5) for f in (own, partial(peer, block=True)))),
            ]
            for name, (own, peer) in calls.items()
        ]
        print_table(f"An array of {array.nbytes / 2**20:.0f} MiB, in ms", header, rows)
