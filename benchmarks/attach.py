"""Times how long a new Jupyter kernel takes to attach to a detached cluster."""

import os
import statistics
import tempfile
from unittest import mock

from nbdist.daemon.lifecycle import list_clusters, stop_daemon
from nbdist.daemon.registry import DIRECTORY_VARIABLE

from .kernel import start_kernel
from .report import format_number, print_table

TRIAL_COUNT = 5
TARGET_SECONDS = 0.5

START_LINE = "%distributed start -n 2 --name benchmark --detach"
LOGGING_CELL = """%%distributed --background
import itertools, time
for step in itertools.count():
    nbdist.log(loss=1 / (1 + step))
    if step > 100_000:
        print(step)
        time.sleep(0.1)"""


def time_attach() -> float:
    """Returns the request-to-reply seconds of the start line, in a kernel that has just started."""
    with start_kernel() as run_cell:
        run_cell("%load_ext nbdist")
        return run_cell(START_LINE)


def format_row(state: str) -> list[str]:
    times = [time_attach() for _ in range(TRIAL_COUNT)]
    seconds = statistics.median(times), max(times), TARGET_SECONDS
    return [state, *(format_number(1000 * value) for value in seconds)]


def main() -> None:
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as directory,
        mock.patch.dict(os.environ, {DIRECTORY_VARIABLE: directory}),
    ):
        try:
            time_attach()  # starts the cluster
            rows = [format_row("idle")]
            with start_kernel() as run_cell:
                run_cell(f"%load_ext nbdist\n{START_LINE}")
                run_cell(LOGGING_CELL)
            rows.append(format_row("in a cell that has logged 100,000 points a rank"))
        finally:
            for entry in list_clusters():
                stop_daemon(entry)
    print_table("Attaching to 2 ranks, in ms", ["", "median", "slowest", "target"], rows)
