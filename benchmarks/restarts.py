"""Times a restart, from a rank's death to the next step, against `torchrun --max-restarts`."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path

import psutil

import nbdist
from nbdist.system.network import find_free_port

from .report import format_number, print_table

WIDTH = 1024
TRAINING_SECONDS = 20  # before the death, in which nbdist's standby ranks start
TIMEOUT_SECONDS = 240

# Both sides train this model. They append a line to steps.txt for each step, until `stop` exists.
TRAINING_CODE = """
import os, time, torch

{initialize}
model = torch.nn.Sequential(*(torch.nn.Linear({width}, {width}) for _ in range(4)))
{wrap}
{load}
while step < 3 or not {agree_to_stop}:
    optimizer.zero_grad()
    parallel_model(torch.randn(8, {width})).square().mean().backward()
    optimizer.step()
    step += 1
    if step == 2:
        {save}
    with open("steps.txt", "a") as file:
        print(os.getpid(), step, time.time(), file=file)
    time.sleep(0.05)
"""
NBDIST_PARTS = {
    "initialize": "",
    "wrap": "parallel_model = model\n"
    "optimizer = nbdist.torch.DistributedOptimizer(torch.optim.AdamW(model.parameters()))",
    "load": "values = nbdist.torch.load_checkpoint(model=model, optimizer=optimizer)\n"
    "step = values['step'] if values else 0",
    "agree_to_stop": "nbdist.allreduce(int(os.path.exists('stop')))",
    "save": "nbdist.torch.save_checkpoint(model=model, optimizer=optimizer, step=step)",
}
# A store for each attempt, since the keys of an earlier one would make Gloo connect to dead ranks.
TORCHRUN_PARTS = {
    "initialize": "import torch.distributed as dist\n"
    "store = dist.FileStore('store' + os.environ['TORCHELASTIC_RESTART_COUNT'], 2)\n"
    "dist.init_process_group('gloo', store=store, rank=int(os.environ['RANK']), world_size=2)",
    "wrap": "parallel_model = torch.nn.parallel.DistributedDataParallel(model)\n"
    "optimizer = torch.optim.AdamW(model.parameters())",
    "load": "step = 0\n"
    "if os.path.exists('state.pt'):\n"
    "    model_state, optimizer_state, step = torch.load('state.pt', mmap=True)\n"
    "    model.load_state_dict(model_state); optimizer.load_state_dict(optimizer_state)",
    "agree_to_stop": "(dist.all_reduce(n := torch.tensor(int(os.path.exists('stop')))) or n)",
    "save": "dist.get_rank() or torch.save((model.state_dict(), optimizer.state_dict(), step), "
    "'state.pt')",
}
# torchrun itself, except that its store listens only on loopback.
TORCHRUN_PROGRAM = """
import functools, socket, sys
from torch.distributed import run
from torch.distributed.elastic.rendezvous import static_tcp_rendezvous as rendezvous

listener = socket.create_server(("127.0.0.1", int(sys.argv[1]))).detach()
rendezvous.TCPStore = functools.partial(rendezvous.TCPStore, master_listen_fd=listener)
options = "--nproc-per-node 2 --max-restarts 1 --monitor-interval 0.01 --master-addr 127.0.0.1"
run.main([*options.split(), "--master-port", sys.argv[1], "train.py"])
"""


def wait_for_step(predicate: Callable[[int, int], bool]) -> tuple[int, int, float]:
    """Returns the pid, number and time of the first step whose pid and number match."""
    deadline, path = time.monotonic() + TIMEOUT_SECONDS, Path("steps.txt")
    while time.monotonic() < deadline:
        for line in path.read_text().splitlines() if path.exists() else ():
            pid, step, timestamp = line.split()
            if predicate(int(pid), int(step)):
                return int(pid), int(step), float(timestamp)
        time.sleep(0.1)
    raise TimeoutError(f"no step within {TIMEOUT_SECONDS} s")


def time_restart(training_seconds: float) -> tuple[float, float]:
    """Kills a rank. Returns the seconds to the next step, and the MB of all processes before."""
    first_pid, _, _ = wait_for_step(lambda _, step: step == 10)
    time.sleep(training_seconds)
    processes = psutil.Process().children(recursive=True)
    megabytes = sum(process.memory_full_info().pss for process in processes) / 1e6
    second_pid, _, _ = wait_for_step(lambda pid, _: pid != first_pid)
    os.kill(first_pid, signal.SIGKILL)
    kill_time = time.time()
    _, step, step_time = wait_for_step(lambda pid, _: pid not in (first_pid, second_pid))
    assert step == 3, "it has not resumed from the checkpoint"
    Path("stop").touch()
    return step_time - kill_time, megabytes


def time_nbdist(training_seconds: float) -> tuple[float, float]:
    with nbdist.Cluster(2, threads=1) as cluster:
        code = TRAINING_CODE.format(width=WIDTH, **NBDIST_PARTS)
        cluster.options(max_restarts=1).execute_in_background(code)
        result = time_restart(training_seconds)
        cluster.wait()
    return result


def time_torchrun() -> tuple[float, float]:
    Path("train.py").write_text(TRAINING_CODE.format(width=WIDTH, **TORCHRUN_PARTS))
    command = [sys.executable, "-c", TORCHRUN_PROGRAM, str(find_free_port())]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as launcher:
        try:
            return time_restart(0)
        finally:
            launcher.terminate()


def main() -> None:
    cases = {
        "torchrun --max-restarts": time_torchrun,
        "nbdist": lambda: time_nbdist(TRAINING_SECONDS),
        "nbdist, at the 10th step": lambda: time_nbdist(0),
    }
    results = []
    for time_case in cases.values():
        with tempfile.TemporaryDirectory() as directory, chdir(directory):
            results.append(time_case())
    rows = [
        [name, format_number(seconds), f"{results[0][0] / seconds:.1f}x", format_number(megabytes)]
        for name, (seconds, megabytes) in zip(cases, results, strict=True)
    ]
    header = ["", "seconds", "speed-up", "MB before the death"]
    print_table("From a rank's death to the next step, on 2 ranks", header, rows)
