"""Measures reading the store in a fresh process: many short runs, and some long ones."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from array import array
from pathlib import Path

import numpy as np

from nbdist.tracking.run import Run, generate_run_id
from nbdist.tracking.store import RunFile

from .report import format_number, print_table

ROUND_COUNT = 5
SAVE_COUNT = 20  # of one run, so that its file has grown as in training
TIMED_PROGRAM = """
import time
from nbdist import runs
start_time = time.perf_counter()
result = {}
print(time.perf_counter() - start_time)"""


def fill_store(home: Path, run_count: int, series_count: int, point_count: int) -> None:
    run = Run("resnet", status="finished", source=TIMED_PROGRAM * 5)
    run.params = {"lr": 0.1, "width": 32, "seed": 0}
    file = RunFile(home / "runs" / f"{run.id}.sqlite")
    rows = np.random.default_rng(0).random((point_count, 3))
    rows[:, 0] = np.arange(point_count)
    for part in np.array_split(rows, SAVE_COUNT):
        for index in range(series_count):
            run.append_points((f"loss{index // 2}", index % 2), array("d", part.tobytes()))
        file.save_run(run)
    for _ in range(run_count - 1):
        shutil.copy(file.path, file.path.with_stem(generate_run_id()))


def time_expression(expression: str, run_count: int, series_count: int, point_count: int) -> str:
    with tempfile.TemporaryDirectory() as home:
        fill_store(Path(home), run_count, series_count, point_count)
        command = [sys.executable, "-c", TIMED_PROGRAM.format(expression)]
        environment = os.environ | {"NBDIST_HOME": home}
        seconds = [
            float(subprocess.check_output(command, env=environment)) for _ in range(ROUND_COUNT)
        ]
    return format_number(statistics.median(seconds))


def main(short_run_count: int = 5000, long_run_count: int = 100) -> None:
    rows = [
        [
            f"`runs()` over {short_run_count:,} runs of 4 series",
            time_expression("runs()", short_run_count, 4, 20),
        ],
        [
            f"Reading {long_run_count:,} runs of 100,000 points",
            time_expression(
                "[run.read_points(('loss0', 0)) for run in runs()]", long_run_count, 1, 100_000
            ),
        ],
    ]
    print_table("The store, in a fresh process", ["", "seconds"], rows)
