"""Measures CPU use while waiting, release latency after a peer fails, and staging memory."""

import statistics
import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import psutil

import nbdist

from .report import format_number, print_table

MIB = 2**20


def measure_waiting_cpu_fraction(use_mpi: bool) -> float:
    from mpi4py import MPI

    nbdist.barrier()
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    time.sleep(2 * nbdist.rank())
    MPI.COMM_WORLD.Barrier() if use_mpi else nbdist.barrier()
    return (time.process_time() - start_cpu_time) / (time.perf_counter() - start_time)


def measure_staging_bytes() -> int:
    """The growth of a rank's peak memory, beyond its input and one result."""

    def read_peak_rss() -> int:
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024

    x = np.ones((2**13, 2**13), np.float32)[:, ::2]
    calls: list[Callable[..., object]] = [nbdist.allreduce, nbdist.broadcast, nbdist.alltoall]
    initial_rss = psutil.Process().memory_info().rss
    nbdist.allreduce(x, inplace=True)
    for call in calls:
        call(x)
    return read_peak_rss() - initial_rss - x.nbytes


RELEASE_CELL = """
import time
nbdist.barrier()
try:
    if nbdist.rank() == 1:
        time.sleep(0.05)  # until rank 0 has stopped spinning
        raise ValueError
    nbdist.allreduce(1)
finally:
    end_time = time.monotonic()
"""


def measure_release_milliseconds(cluster: nbdist.Cluster) -> float:
    with suppress(nbdist.CellError):
        cluster.execute(RELEASE_CELL)
    release_time, raise_time = cluster.pull("end_time")
    return float(release_time - raise_time) * 1000


def main() -> None:
    with nbdist.Cluster(2) as cluster:
        nbdist_fraction, mpi_fraction = (
            cluster.run(measure_waiting_cpu_fraction, use_mpi)[0] for use_mpi in (False, True)
        )
        latencies = [measure_release_milliseconds(cluster) for _ in range(50)]
    cpu_use = f"{nbdist_fraction:.2%} of a core (MPICH: {mpi_fraction:.0%})"
    rows = [["a rank that waits for 2 s", cpu_use]]
    median, worst = format_number(statistics.median(latencies)), format_number(max(latencies))
    rows.append(["from an exception to a peer's release", f"{median} ms (worst of 50: {worst})"])
    for rank_count in (2, 8):
        with nbdist.Cluster(rank_count) as cluster:
            staging_mib = max(cluster.run(measure_staging_bytes)) / MIB
        label = f"staging for a strided 128 MiB, {rank_count} ranks"
        rows.append([label, f"{format_number(staging_mib)} MiB a rank"])
    print_table("Footprint", ["", "nbdist"], rows)
