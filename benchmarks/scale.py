"""Measures how a cluster's costs grow with the number of ranks, in a new Jupyter kernel."""

import statistics
from collections.abc import Callable

from .kernel import capture_output, start_kernel
from .report import format_number, print_table

RANK_COUNTS = [2, 4, 8, 16, 32]
LOGGING_CELL = """%%distributed
import time
for step in range(100):
    time.sleep(0.05)
    nbdist.log(loss=nbdist.allreduce(1 / (step + 1), "mean") + nbdist.rank())
"""


def get_kernel_cpu_seconds(run_cell: Callable[..., float]) -> float:
    return float(capture_output(run_cell, "import time; print(time.process_time())"))


def measure_cluster(rank_count: int) -> list[float]:
    """Returns a value for each row of the table, with times in seconds."""
    with start_kernel() as run_cell:
        start = run_cell(f"%load_ext nbdist\n%distributed start -n {rank_count}")
        cell = statistics.median(run_cell("%%distributed\nx = 1") for _ in range(40))
        allreduce = run_cell("%%distributed\nfor _ in range(1000): nbdist.allreduce(1)") / 1000
        run_cell(LOGGING_CELL)  # warm-up, which imports the chart modules
        initial_cpu_seconds = get_kernel_cpu_seconds(run_cell)
        seconds = run_cell(LOGGING_CELL)
        load = (get_kernel_cpu_seconds(run_cell) - initial_cpu_seconds) / seconds
        stop = run_cell("%distributed stop")
    with start_kernel() as run_cell:
        torch_start = run_cell(f"%load_ext nbdist\n%distributed start -n {rank_count}")
        torch_import = run_cell("%%distributed\nimport torch")
    return [start, torch_start + torch_import, torch_import, cell, allreduce, load, stop]


def main() -> None:
    rows = zip(*map(measure_cluster, RANK_COUNTS), strict=True)
    start, torch_start, torch_import, cell, allreduce, load, stop = rows
    rows = [
        ["start, in s", *map(format_number, start)],
        ["… and a first cell that imports torch", *map(format_number, torch_start)],
        ["… that cell alone", *map(format_number, torch_import)],
        ["a trivial cell, in ms", *(format_number(1000 * seconds) for seconds in cell)],
        ["allreduce of a number, in µs", *(format_number(1e6 * seconds) for seconds in allreduce)],
        ["the kernel's load under a live plot", *(f"{fraction:.0%}" for fraction in load)],
        ["stop, in s", *map(format_number, stop)],
    ]
    print_table("By the number of ranks", ["", *map(str, RANK_COUNTS)], rows)
