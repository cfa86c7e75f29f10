"""Compares cluster operations with ipyparallel's, in a new Jupyter kernel."""

import statistics

import psutil

import nbdist

from .kernel import start_kernel
from .report import format_number, print_table

TRIAL_COUNT = 3

IPYPARALLEL_START = """
import ipyparallel
cluster = ipyparallel.Cluster(engines="mpi", n=2, log_level=40)
client = cluster.start_and_connect_sync(activate=True)
"""
PUSH_CELLS = "%distributed push big", "client[:].push({'big': big}, block=True)"
# nbdist's cell, ipyparallel's cell, and the repeat count.
WORKLOADS = {
    "a trivial cell": ("%%distributed\nx = 1", "%%px\nx = 1", 200),
    "200,000 lines a rank": (
        "%%distributed\nfor i in range(200_000): print(pid, i)",
        "%%px\nfor i in range(200_000): print(pid, i)",
        1,
    ),
    "pushing 256 MiB to both, the first time": (*PUSH_CELLS, 1),
    "… again and again": (*PUSH_CELLS, 7),
    "pulling it from one": (
        "%distributed pull big@0",
        "big = client[0].pull('big', block=True)",
        7,
    ),
}
# The start cell, the cell magic, and the stop cell.
SESSIONS = {
    "nbdist": ("%load_ext nbdist\n%distributed start -n 2", "%%distributed", "%distributed stop"),
    "ipyparallel": (IPYPARALLEL_START, "%%px", "cluster.stop_cluster_sync()"),
}


def time_session(tool_index: int, start_cell: str, magic: str, stop_cell: str) -> list[float]:
    """Returns the request-to-reply seconds of the start, each workload, and the stop."""
    with start_kernel() as run_cell:
        times = [run_cell(start_cell) + run_cell(f"{magic}\nimport os; pid = os.getpid()")]
        run_cell("import numpy; big = numpy.random.rand(2**25)")
        for *cells, repeat_count in WORKLOADS.values():
            times.append(
                statistics.median(run_cell(cells[tool_index]) for _ in range(repeat_count))
            )
        return [*times, run_cell(stop_cell)]


def measure_memory_growth() -> list[list[str]]:
    """Returns each process's RSS after each quarter of 200 pulls and 5,000 distinct cells."""
    with nbdist.Cluster(2) as cluster:
        cluster.execute("import numpy; x = numpy.ones(1_250_000)")
        controller = next(
            child for child in psutil.Process().children() if "controller" in child.cmdline()[-1]
        )
        processes = {
            "kernel": psutil.Process(),
            "controller": controller,
            "rank 0": psutil.Process(cluster.status()[0].pid),
        }
        rows = [[name] for name in processes]
        for quarter in range(4):
            for cell in range(1250):
                cluster.execute(f"y = {quarter} * {cell}")
                if cell % 25 == 0:
                    cluster.pull("x")
            for row, process in zip(rows, processes.values(), strict=True):
                row.append(f"{process.memory_info().rss / 1e6:.1f}")
        return rows


def main() -> None:
    sessions = list(enumerate(SESSIONS.values()))
    trials = [
        [time_session(tool_index, *cells) for tool_index, cells in sessions]
        for _ in range(TRIAL_COUNT)
    ]
    rows = []
    for index, name in enumerate(["start, to the first finished cell", *WORKLOADS, "stop"]):
        nbdist_seconds, baseline_seconds = (
            statistics.median(trial[tool_index][index] for trial in trials) for tool_index in (0, 1)
        )
        times = format_number(1000 * nbdist_seconds), format_number(1000 * baseline_seconds)
        rows.append([name, *times, f"{baseline_seconds / nbdist_seconds:.1f}x"])
    print_table("A cluster of 2 ranks, in ms", ["", *SESSIONS, "ratio"], rows)
    quarters = [f"{cells:,} cells" for cells in (1250, 2500, 3750, 5000)]
    print_table(
        "Resident memory in MB, with 200 pulls of 10 MB", ["", *quarters], measure_memory_growth()
    )
