"""A script for mpiexec that times the cases with the given indices. Rank 0 prints JSON."""

import json
import statistics
import sys
import tempfile
import timeit
from typing import Any

import numpy as np
from mpi4py import MPI

import nbdist

from .cases import CASES, Case

ROUND_COUNT, ROUND_SECONDS = 7, 0.015


def measure_seconds_per_call(timer: timeit.Timer, call_count: int) -> float:
    """Returns the slowest rank's mean."""
    nbdist.barrier()
    return float(nbdist.allreduce(timer.timeit(call_count) / call_count, "max"))


def calibrate_call_count(timer: timeit.Timer) -> int:
    """Returns the number of calls that take about ROUND_SECONDS."""
    measure_seconds_per_call(timer, 1)  # touches memory and opens connections
    call_count = 1
    while (elapsed := measure_seconds_per_call(timer, call_count) * call_count) < ROUND_SECONDS / 4:
        call_count *= 4
    return max(1, round(call_count * ROUND_SECONDS / elapsed))


def time_case(case: Case, nbytes: int, namespace: dict[str, Any]) -> list[float]:
    """Returns nbdist's and the baseline's microseconds. Rounds alternate, to cancel load drift."""
    dtype = np.dtype(case.dtype)
    namespace = namespace | {"dtype": dtype, "zeros": lambda length: np.full(length, 0, dtype)}
    namespace["x"] = namespace["zeros"](max(1, nbytes // dtype.itemsize))
    exec(case.setup, namespace)
    timers = [
        timeit.Timer(statement, globals=namespace)
        for statement in (case.nbdist_statement, case.baseline_statement)
    ]
    call_counts = list(map(calibrate_call_count, timers))
    rounds = [list(map(measure_seconds_per_call, timers, call_counts)) for _ in range(ROUND_COUNT)]
    return [statistics.median(times) * 1e6 for times in zip(*rounds, strict=True)]


def start_gloo(store_directory: str) -> dict[str, Any]:
    import torch
    import torch.distributed as dist

    store_url = f"file://{nbdist.broadcast_object(store_directory)}/store"
    dist.init_process_group("gloo", store_url, rank=nbdist.rank(), world_size=nbdist.size())
    return {"torch": torch, "dist": dist}


def main(cases: list[Case]) -> None:
    namespace = {"np": np, "nbdist": nbdist, "n": nbdist.size()}
    namespace |= {"mpi": MPI.COMM_WORLD, "IN_PLACE": MPI.IN_PLACE, "MAX": MPI.MAX}
    with tempfile.TemporaryDirectory() as store_directory:
        if cases[0].is_gloo_baseline:
            namespace |= start_gloo(store_directory)
        times = [[time_case(case, nbytes, namespace) for nbytes in case.sizes] for case in cases]
        if cases[0].is_gloo_baseline:
            namespace["dist"].destroy_process_group()
        nbdist.barrier()
    if nbdist.rank() == 0:
        print(json.dumps(times))


if __name__ == "__main__":
    main([CASES[int(index)] for index in sys.argv[1:]])
