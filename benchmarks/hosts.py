"""Compares nbdist with flat MPI and Gloo on 2 hosts of 2 ranks at 1 Gbit/s (scripts/testbed.sh)."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

import nbdist

from .report import format_number, print_table
from .training import (
    MODELS,
    TRAINING_METHODS,
    create_gloo_baseline,
    create_training_step,
    time_interleaved,
)

HOSTS, BANDWIDTH_BYTES_PER_SECOND = "a:2,b:2", 1e9 / 8
# TCP, IP and Ethernet headers count against the bandwidth limit.
PAYLOAD_FRACTION = 1448 / 1514
SIZES_BYTES = {"4 B": 4, "4 KiB": 1 << 12, "64 KiB": 1 << 16, "256 KiB": 1 << 18}
SIZES_BYTES |= {"1 MiB": 1 << 20, "4 MiB": 1 << 22, "16 MiB": 1 << 24}
# Environment variables and Cluster options. Four ranks share two CPUs, so an MPI that yields
# while it waits may be the fastest.
FLAT_MPI_CONFIGURATIONS = {
    "MPICH": ({}, {}),
    "MPICH, yielding": ({"MPIR_CVAR_ENABLE_HEAVY_YIELD": "1"}, {}),
    "Open MPI, yielding": (
        {"MPI4PY_LIBMPI": "libmpi.so.40"},
        {"mpiexec": "mpiexec.openmpi", "mpi_args": "-x MPI4PY_LIBMPI --mca mpi_yield_when_idle 1"},
    ),
}


def compute_transfer_seconds(nbytes: int) -> float:
    return nbytes / PAYLOAD_FRACTION / BANDWIDTH_BYTES_PER_SECOND


def time_allreduce(with_gloo: bool) -> list[list[float]]:
    from mpi4py import MPI

    if with_gloo:
        dist.init_process_group("gloo")
        gloo_group = create_gloo_baseline()

    def time_calls(x: np.ndarray) -> list[float]:
        tensor = torch.from_numpy(x)
        calls = [
            lambda: nbdist.allreduce(x, inplace=True),
            lambda: MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, x),
            lambda: dist.all_reduce(tensor, group=gloo_group),
        ]
        return time_interleaved(calls[: 2 + with_gloo], round_count=5, warm_up_count=3)

    return [time_calls(np.zeros(size // 4, np.float32)) for size in SIZES_BYTES.values()]


def time_model(name: str) -> tuple[list[float], int]:
    nbdist.torch.init()
    torch.set_flush_denormal(True)
    create_model, shape = MODELS[name]
    times = time_interleaved(
        [create_training_step(method, create_model(), shape) for method in TRAINING_METHODS],
        round_count=3,
        warm_up_count=4,
    )
    return times, sum(parameter.nbytes for parameter in create_model().parameters())


def run_on_hosts(function, *arguments, variables=(), **options):
    """Returns rank 0's result from a new cluster that has the environment `variables`."""
    with (
        mock.patch.dict(os.environ, variables),
        nbdist.Cluster(hosts=HOSTS, threads=1, **options) as cluster,
    ):
        return cluster.run(function, *arguments)[0]


def compare_allreduce() -> None:
    runs = [
        run_on_hosts(time_allreduce, name == "MPICH", variables=variables, **options)
        for name, (variables, options) in FLAT_MPI_CONFIGURATIONS.items()
    ]
    rows = []
    for (name, size), mpich_run, *other_runs in zip(SIZES_BYTES.items(), *runs, strict=True):
        nbdist_seconds, mpich_seconds, gloo_seconds = mpich_run
        mpi_seconds = [mpich_seconds, *(run[1] for run in other_runs)]
        times = nbdist_seconds, *mpi_seconds, gloo_seconds
        cells = [format_number(1000 * seconds) for seconds in times]
        speedup = min(mpi_seconds) / nbdist_seconds
        utilization = compute_transfer_seconds(size) / nbdist_seconds
        rows.append([name, *cells, f"{speedup:.2f}x", f"{utilization:.0%}"])
    header = ["", "nbdist", *FLAT_MPI_CONFIGURATIONS, "Gloo"]
    header += ["times as fast as any MPI", "of the link's rate"]
    print_table("allreduce across hosts, in ms", header, rows)


def compare_training() -> None:
    rows = []
    for name in list(MODELS)[:4]:
        times, nbytes = run_on_hosts(time_model, name)
        compute_seconds, gloo_seconds, nbdist_seconds, _ = times
        transfer_seconds = compute_transfer_seconds(nbytes)
        cells = [format_number(1000 * seconds) for seconds in (transfer_seconds, *times)]
        overhead = nbdist_seconds / max(compute_seconds, transfer_seconds) - 1
        rows.append([name, *cells, f"{gloo_seconds / nbdist_seconds:.1f}x", f"{overhead:+.0%}"])
    header = ["", "the link alone", *TRAINING_METHODS]
    header += ["times as fast", "beyond the larger of the first two"]
    print_table("A step across hosts, in ms", header, rows)


def enter_testbed(benchmark: str) -> bool:
    """In the testbed, limits the bandwidth. Outside, reruns `benchmark` in it and returns False."""
    testbed = Path(__file__).parent.parent / "scripts/testbed.sh"
    if "TESTBED" not in os.environ:
        subprocess.run([testbed, "run", sys.executable, "-m", "benchmarks", benchmark], check=False)
        return False
    for host in "ab":
        subprocess.run([testbed, "limit", host, "1gbit"], check=True)
    return True


def main() -> None:
    if not enter_testbed("hosts"):
        return
    for name, compare in ("allreduce", compare_allreduce), ("step", compare_training):
        if os.environ.get("ONLY", "") in name:
            compare()
