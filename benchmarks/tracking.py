"""Measures logging: one call, a training loop's overhead, and a very long run."""

import os
import re
import statistics
import tempfile
import time
import timeit
from array import array
from collections.abc import Callable
from contextlib import chdir

import numpy as np

import nbdist
from nbdist.comet.switches import SWITCHES
from nbdist.display.charts.data.frames import TailEncoder
from nbdist.display.charts.data.specs import build_run_panels
from nbdist.system.environment import override_variables
from nbdist.tracking import store

from .kernel import capture_output, start_kernel
from .report import format_number, print_table

ROUND_COUNT = 7
MODEL_CELL = """%%distributed
import time, torch
from torch import nn
model = nn.Sequential(
    nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
optimizer = nbdist.torch.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.01), model)
data = [(torch.randn(32, 784), torch.randint(10, [32])) for _ in range(1000)]"""
TRAINING_LOOP_CELL = """%%distributed {option}
start_time = time.perf_counter()
for step in range({step_count}):
    x, y = data[step % 1000]
    loss = nn.functional.cross_entropy(model(x), y.roll(step))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    {last_line}
print("took", time.perf_counter() - start_time)"""


def time_log_calls() -> None:
    os.environ.update(SWITCHES, COMET_LOGGING_CONSOLE="ERROR")
    import comet_ml
    import torch
    from torch.utils.tensorboard import SummaryWriter

    comet, tensorboard = comet_ml.start(online=False), SummaryWriter("tensorboard")
    values = {"a float": 0.5, "a tensor": torch.tensor(0.5)}
    rows = []
    for kind, value in values.items():
        calls = [
            lambda value=value: nbdist.log(loss=value, step=1),
            lambda value=value: comet.log_metric("loss", value, step=1),
            lambda value=value: tensorboard.add_scalar("loss", value, 1),
        ]
        rounds = []
        for _ in range(ROUND_COUNT):
            rounds.append([])
            for call in calls:
                rounds[-1].append(timeit.timeit(call, number=5000) / 5000 * 1e6)
                comet.flush(), tensorboard.flush()  # or their threads would slow the next call
        nbdist_time, *baseline_times = np.median(rounds, axis=0)
        rows.append(
            [
                kind,
                *map(format_number, [nbdist_time, *baseline_times]),
                f"{min(baseline_times) / nbdist_time:.0f}x",
            ]
        )
    comet.end(), tensorboard.close()
    print_table("One call, in µs", ["", "nbdist", "Comet", "TensorBoard", "ratio"], rows)


def time_training(run_cell: Callable[..., float]) -> list[list[str]]:
    def time_loop(last_line: str) -> float:
        code = TRAINING_LOOP_CELL.format(option="", step_count=15_000, last_line=last_line)
        return float(re.findall(r"took (\S+)", capture_output(run_cell, code))[0])

    run_cell(MODEL_CELL)
    pairs = [(time_loop("pass"), time_loop("nbdist.log(loss=loss)")) for _ in range(ROUND_COUNT)]
    overheads = sorted(with_log / without_log - 1 for without_log, with_log in pairs)
    text = f"{statistics.median(overheads):.1%} (from {overheads[0]:.1%} to {overheads[-1]:.1%})"
    return [[f"slowing of a {format_number(statistics.median(p for p, _ in pairs))} s loop", text]]


def time_long_run() -> list[list[str]]:
    with nbdist.Cluster(4) as cluster:
        cluster.options(plot=False).execute(
            "import random\nfor step in range(1_000_000): nbdist.log(loss=random.random())"
        )
    start_time = time.perf_counter()
    run = store.load_run(store.get_run_path(nbdist.last_run().id))
    run.plot().to_png()
    reload_seconds = time.perf_counter() - start_time
    stored_count = sum(len(run.series("loss", rank)[0]) for rank in range(4))
    short_run = nbdist.Run(points={key: run.points[key][:3000] for key in run.points})
    return [
        ["points stored of 4 x 1,000,000", f"{stored_count:,}"],
        ["reopening and plotting them", f"{reload_seconds:.2f} s"],
        ["a frame at 1,000 points a rank", f"{format_number(time_frame(short_run))} ms"],
        ["a frame at 1,000,000", f"{format_number(time_frame(run))} ms"],
    ]


def time_frame(run: nbdist.Run) -> float:
    encoder = TailEncoder(build_run_panels(run))

    def draw_frame() -> None:
        for points in run.points.values():
            points.extend(array("d", [points[-3] + 1, 0, 0.5]))
        encoder.encode_tail()

    return statistics.median(timeit.repeat(draw_frame, number=1, repeat=50)) * 1000


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as directory,
        chdir(directory),
        override_variables({"NBDIST_HOME": directory}),
    ):
        nbdist.start_run()
        time_log_calls()
        nbdist.end_run()
        with start_kernel() as run_cell:
            run_cell("%load_ext nbdist\n%distributed start -n 2")
            rows = time_training(run_cell)
        print_table("The live plot and the store", ["", "nbdist"], rows + time_long_run())
