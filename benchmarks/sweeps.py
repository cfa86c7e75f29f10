"""Times sweeps against Ray and Optuna, and checks that a long sweep's costs stay flat.

Ray has no build for Python 3.15, so its rows need another interpreter:

    python3.14 -m venv /tmp/ray && /tmp/ray/bin/pip install "ray[tune,train]" torch
    RAY_PYTHON=/tmp/ray/bin/python make bench ARGS=sweeps
"""

import io
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout

import psutil

import nbdist

from . import sweep_programs
from .report import format_number, print_table
from .sweep_programs import RANK_COUNT, REPORT_COUNT, TRIAL_SECONDS, Times

TIMED_TRIAL_COUNT = 24
DDP_TRIAL_COUNT = 12
RAY_TRAIN_TRIAL_COUNT = 4  # each starts new workers, so all 12 would take minutes
LONG_TRIAL_COUNT = 1000
TIMEOUT_SECONDS = 400

# Ray and torchrun listen on every interface, so each program gets only loopback. The end of its
# PID namespace ends all its processes.
NAMESPACE_COMMAND = [
    *("unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"),
    *("sh", "-c", 'ip link set lo up && "$@"', "-"),
]
TORCHRUN_ARGUMENTS = ("-m", "torch.distributed.run", f"--nproc-per-node={RANK_COUNT}")
VARIABLES = {
    "PYTHONSAFEPATH": "1",  # so that no benchmark shadows a module
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes Ray use the loopback address
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.05",  # by default, 2 s for each report
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
}


def run_program(name: str, trial_count: int, *interpreter: str) -> Times:
    """Runs that function of `sweep_programs` in new processes, and returns its times."""
    command = [*NAMESPACE_COMMAND, *interpreter, sweep_programs.__file__, name, str(trial_count)]
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:  # short enough for Ray's sockets
        environment = os.environ | VARIABLES | {"START_TIME": str(time.time())}
        process = subprocess.run(
            command,
            cwd=directory,
            env=environment,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
            check=False,
        )
    if process.returncode:
        raise RuntimeError(f"{name} failed:\n{process.stdout}\n{process.stderr}")
    times: Times = json.loads(process.stdout.rpartition("\ntimes: ")[2].partition("\n")[0])
    return times


def print_comparison(title: str, times_by_tool: dict[str, Times], own_seconds: float) -> None:
    rows = [["the trials' own time", format_number(own_seconds), "", "", ""]]
    for tool, times in times_by_tool.items():
        rows.append([tool])
        for key in "warm", "cold":
            ratio = times[key] / times_by_tool["nbdist"][key]
            rows[-1] += [format_number(times[key]), f"{ratio:.2f}x"]
    print_table(title, ["seconds", "warm", "ratio", "from a cold start", "ratio"], rows)


def compare_timed_trials(trial_count: int, ray_python: str | None) -> None:
    times = {"nbdist": run_program("time_nbdist", trial_count, sys.executable)}
    if ray_python:
        times["Ray Tune, reusing actors"] = run_program("time_ray_tune", trial_count, ray_python)
    title = f"{trial_count} trials of {TRIAL_SECONDS} s, with {REPORT_COUNT} reports each"
    print_comparison(title, times, trial_count * TRIAL_SECONDS / RANK_COUNT)


def compare_ddp_trials(trial_count: int, ray_python: str | None) -> None:
    torchrun = sys.executable, *TORCHRUN_ARGUMENTS, "--master-addr=127.0.0.1"
    times = {
        "nbdist": run_program("time_nbdist_ddp", trial_count, sys.executable),
        "Optuna under torchrun": run_program("time_optuna", trial_count, *torchrun),
    }
    if ray_python:
        count = min(trial_count, RAY_TRAIN_TRIAL_COUNT)
        ray_times = run_program("time_ray_train", count, ray_python)
        seconds = ray_times["sweep"] * trial_count / count
        tool = f"Ray Train under Tune, scaled from {count} trials"
        times[tool] = {"warm": seconds, "cold": ray_times["start"] + seconds}
    title = f"{trial_count} DDP trials of {RANK_COUNT} ranks"
    print_comparison(title, times, times["nbdist"]["own"])


def measure_long_sweep(trial_count: int) -> None:
    """Each trial logs its rank's resources, and the interval between starts is a trial's cost."""

    def run_trial(index: int) -> None:
        process = psutil.Process()
        nbdist.log(
            start=time.time(),
            MB=process.memory_info().rss / 1e6,
            descriptors=process.num_fds(),
            threads=process.num_threads(),
        )

    with nbdist.Cluster(RANK_COUNT, threads=1) as cluster, redirect_stdout(io.StringIO()):
        sweep = nbdist.run_sweep(run_trial, {"index": list(range(trial_count))}, cluster=cluster)
    samples = [{name: run.latest(name)[0] for name in run.metrics} for run in sweep.runs]
    resources, count, rows = ["MB", "descriptors", "threads"], trial_count // 10, []
    for start in count, trial_count - count:  # the first tenth includes imports
        part = samples[start : start + count]
        start_times = [sample["start"] for sample in part]
        seconds = RANK_COUNT * (max(start_times) - min(start_times)) / (count - 1)
        values = [1000 * seconds, *(max(sample[name] for sample in part) for name in resources)]
        rows.append([f"{start} to {start + count - 1}", *map(format_number, values)])
    header = ["trials", "ms a trial", *(f"a rank's {name}" for name in resources)]
    print_table(f"{trial_count:,} empty trials", header, rows)


def main() -> None:
    if not (ray_python := os.environ.get("RAY_PYTHON")):
        print(f"Ray is skipped, since RAY_PYTHON is not set. {__doc__}")
    compare_timed_trials(TIMED_TRIAL_COUNT, ray_python)
    compare_ddp_trials(DDP_TRIAL_COUNT, ray_python)
    measure_long_sweep(LONG_TRIAL_COUNT)
