"""Measures the charts in JupyterLab in Chromium, and TensorBoard on the same points."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from array import array
from pathlib import Path
from typing import Any

import numpy as np

import nbdist
from nbdist.system.environment import override_variables

from .browser import (
    RECORD_DRAWS,
    VIEWPORT,
    Notebook,
    launch_browser,
    start_notebook,
    wait_for_draws,
)
from .report import print_table
from .tensorboard_server import time_tensorboard, write_event_file
from .tracking import MODEL_CELL, TRAINING_LOOP_CELL

STORE_SIZES = [(3, 1000), (100, 100_000)]
"""The number of runs, and of points in each."""
REPEAT_COUNT = 3
TRAINING_PAIR_COUNT = 6
TRAINING_SECONDS = 10
IDLE_SECONDS = 4  # before a repeat, so that the previous one's fallback image has been drawn
LOGGING_SECONDS = 10

# The step is the time of the call, in milliseconds.
CLOCK_CELL = """%%distributed
import time
end_time = time.time() + {seconds}
while (now := time.time()) < end_time:
    if nbdist.rank() == 1:
        nbdist.log(loss=now % 1, step=int(1000 * (now - {origin})))
    time.sleep(0.01)"""
DASHBOARD_CELL = "import nbdist\nnbdist.dashboard(nbdist.runs())"
# Moves the pointer in each frame, and returns the frames' durations.
HOVER_SCRIPT = """async plot => {
    const {left, top, width, height} = plot.getBoundingClientRect();
    const times = [];
    for (let index = 0; index <= 180; index++) {
        times.push(await new Promise(requestAnimationFrame));
        plot.dispatchEvent(new PointerEvent("pointermove", {
            clientX: left + width * (index + 10) / 200,
            clientY: top + height * (0.5 + 0.3 * Math.sin(index / 10)),
            bubbles: true,
        }));
    }
    return times.slice(1).map((time, index) => (time - times[index]) / 1000);
}"""


def measure_delays(notebook: Notebook) -> list[list[str]]:
    """Each point's delay is to the first draw that includes it."""
    origin = time.time()
    notebook.run_cell(CLOCK_CELL.format(seconds=LOGGING_SECONDS, origin=origin))
    steps = np.asarray(nbdist.runs()[-1].series("loss", 1)[0])
    timestamps, last_steps, _ = np.transpose(wait_for_draws(notebook.page, steps[-1]))
    log_times = origin + steps / 1000
    delays = timestamps[np.searchsorted(last_steps, steps)] - log_times
    later_delays = delays[log_times > timestamps[0]]
    return [
        ["from `log` to the screen, median", f"{np.median(later_delays):.2f} s", "0.3 s"],
        ["… worst", f"{later_delays.max():.2f} s", "0.3 s"],
        ["… a kernel's first point", f"{delays[0]:.2f} s", "0.3 s"],
    ]


def time_training(notebook: Notebook, rank_count: int) -> list[str]:
    def time_loop(option: str, step_count: int) -> float:
        fields = {"option": option, "step_count": step_count, "last_line": "nbdist.log(loss=loss)"}
        text = notebook.run_cell(TRAINING_LOOP_CELL.format(**fields))
        if not option:
            wait_for_draws(notebook.page)
        return float(re.findall(r"took (\S+)", text)[0])

    notebook.run_cell(f"%distributed stop\n%distributed start -n {rank_count} --threads 1")
    notebook.run_cell(MODEL_CELL)
    step_count = round(TRAINING_SECONDS * 500 / time_loop("--no-plot", 500))
    overheads = []
    for index in range(TRAINING_PAIR_COUNT):
        options = ["", "--no-plot"][:: -1 if index % 2 else 1]
        seconds = {option: time_loop(option, step_count) for option in options}
        overheads.append(seconds[""] / seconds["--no-plot"] - 1)
    text = f"{statistics.median(overheads):.1%} (from {min(overheads):.1%} to {max(overheads):.1%})"
    return [f"slowing of training on {rank_count} of {os.process_cpu_count()} cores", text, "2%"]


def write_runs(log_directory: Path, run_count: int, point_count: int) -> None:
    """Writes the same noisy curves to nbdist's store and to `log_directory`."""
    generator, steps = np.random.default_rng(0), np.arange(point_count)
    for index in range(run_count):
        losses = np.exp(-generator.uniform(1, 9) * steps / point_count)
        losses += generator.normal(0, 0.02, point_count)
        points = np.column_stack([steps, time.time() + steps / 100, losses.astype(np.float32)])
        run = nbdist.start_run(f"run {index}", params={"seed": index})
        run.append_points(("loss", 0), array("d", points.tobytes()))
        nbdist.end_run()
        write_event_file(log_directory / f"run {index}", points)


def measure_hover(notebook: Notebook) -> str:
    plot = notebook.page.locator('.nbdist-panel[data-title="loss"] .u-over')
    plot.hover()
    durations = plot.evaluate(HOVER_SCRIPT)
    notebook.page.locator(".nbdist-tooltip").wait_for()
    return f"{1 / statistics.mean(durations):.0f} (longest frame {max(durations) * 1000:.0f} ms)"


def time_export(browser: Any, page_path: Path) -> float:
    run_ids, start_time = [run.id for run in nbdist.runs()], time.time()
    command = [sys.executable, "-m", "nbdist", "export", *run_ids, "-o", page_path]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    with browser.new_context(viewport=VIEWPORT) as context:
        context.add_init_script(RECORD_DRAWS)
        page = context.new_page()
        page.goto(page_path.as_uri(), wait_until="commit")
        return wait_for_draws(page, line_count=len(run_ids))[-1].timestamp - start_time


def compare_first_charts(browser: Any, run_count: int, point_count: int) -> None:
    def time_dashboard() -> float:
        notebook.run_cell(DASHBOARD_CELL)
        draws = wait_for_draws(notebook.page, point_count - 1, run_count)
        time.sleep(IDLE_SECONDS)
        return draws[-1].timestamp - notebook.start_time

    with (
        tempfile.TemporaryDirectory() as directory,
        override_variables({"NBDIST_HOME": f"{directory}/nbdist"}),
    ):
        log_directory = Path(directory, "tensorboard")
        write_runs(log_directory, run_count, point_count)
        start_time = time.time()
        with start_notebook(browser) as notebook:
            first_seconds = time_dashboard()
            cold_seconds = notebook.start_time + first_seconds - start_time
            warm_seconds = statistics.median(time_dashboard() for _ in range(REPEAT_COUNT))
            frame_rate = measure_hover(notebook)
        export_seconds = time_export(browser, Path(directory, "page.html"))
        peer_cold, peer_warm = time_tensorboard(browser, log_directory, run_count, REPEAT_COUNT)
    cases = [
        ("starting JupyterLab; starting TensorBoard", cold_seconds, peer_cold),
        ("`nbdist export`; starting TensorBoard", export_seconds, peer_cold),
        ("a new kernel's first cell; starting TensorBoard", first_seconds, peer_cold),
        (
            "the cell again; loading TensorBoard's page again",
            warm_seconds,
            statistics.median(peer_warm),
        ),
    ]
    print_table(
        f"To a first chart of {run_count} runs of {point_count:,} points",
        ["", "nbdist", "TensorBoard", "ratio"],
        [
            [case, f"{own:.2f} s", f"{peer:.2f} s", f"{peer / own:.1f}x"]
            for case, own, peer in cases
        ],
    )
    print(f"\nFrames a second during hover: {frame_rate}")


def main() -> None:
    with launch_browser() as browser:
        with start_notebook(browser) as notebook:
            notebook.run_cell("%load_ext nbdist\n%distributed start -n 2")
            rows = [*measure_delays(notebook), *(time_training(notebook, n) for n in (1, 2))]
        print_table("The live chart", ["", "nbdist", "target"], rows)
        for run_count, point_count in STORE_SIZES:
            compare_first_charts(browser, run_count, point_count)
