"""Kills clients, ranks and supervisors during training, and compares with an unbroken run."""

import os
import random
import subprocess
import sys
import tempfile
import time
import unittest.mock
from collections import Counter
from contextlib import chdir, suppress
from pathlib import Path

import psutil
from support import filter_alive, wait_until

import nbdist

FAULTS = ["kernel", "kernel", "rank", "rank", "rank", "supervisor"]
MAX_FAULT_COUNT = 3  # the job's max_restarts
STEP_COUNT = 80
HANG_TIMEOUT_SECONDS = 300
LOG_PATH = Path("clients.log")


def start_client(*arguments):
    with LOG_PATH.open("a") as log:
        program = Path(__file__).with_name("soak_client.py")
        command = [sys.executable, "-u", program, *arguments]
        return psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)


def list_soak_processes():
    """Returns the live processes that have inherited this soak's private registry."""
    processes, registry = [], os.environ["NBDIST_CLUSTER_DIRECTORY"]
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("NBDIST_CLUSTER_DIRECTORY") == registry:
                processes.append(process)
    return [process for process in filter_alive(processes) if process != psutil.Process()]


def list_rank_processes():
    """Includes standby ranks. A rank is a fork of its monitor."""
    ranks = []
    for process in list_soak_processes():
        with suppress(psutil.Error):
            command = process.cmdline()
            if "rank.py" in " ".join(command) and command == process.parent().cmdline():
                ranks.append(process)
    return ranks


def kill_processes(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def find_run(name):
    """Reads the store. All attempts of a job must have logged to one run."""
    runs = [run for run in nbdist.runs() if run.name == name]
    assert len(runs) <= 1, runs
    return runs[0] if runs else None


def read_points(name):
    """Returns the stored (step, loss) pairs of each rank."""
    run = find_run(name)
    ranks = run.ranks("loss") if run else []
    return {rank: list(zip(*run.series("loss", rank), strict=True)) for rank in ranks}


def wait_for_weights(client, name):
    assert client.wait(HANG_TIMEOUT_SECONDS) == 0
    return [Path(f"{name}.weights-{rank}").read_text() for rank in range(2)]


def wait_for_step(client, name, step):
    step_path = Path(f"{name}.step-{step}")
    wait_until(lambda: step_path.exists() or client.poll() is not None, HANG_TIMEOUT_SECONDS)
    assert step_path.exists(), f"the client exited with status {client.poll()}"


def run_with_faults(name, rng, expected_points, expected_weights):
    """Returns the faults that it has injected."""
    client, faults = start_client(name), []
    steps = sorted(rng.sample(range(1, STEP_COUNT + 1), rng.randint(1, MAX_FAULT_COUNT)))
    for step in steps:
        if faults and rng.random() < 0.3:  # probably during a restart or an attach
            time.sleep(rng.random() * 2)
        else:
            wait_for_step(client, name, step)
        faults.append(fault := rng.choice(FAULTS))
        if fault == "rank":
            ranks = list_rank_processes()
            kill_processes(rng.sample(ranks, min(1, len(ranks))))
        elif fault == "kernel":
            if client.poll() is None:
                kill_processes([client, *client.children(recursive=True)])
            client.wait()
            client = start_client()
        else:
            check_killed_supervisor(client, name, expected_points, expected_weights)
            return faults
    assert wait_for_weights(client, name) == expected_weights
    assert read_points(name) == expected_points
    assert find_run(name).status == "finished"
    return faults


def check_killed_supervisor(client, name, expected_points, expected_weights):
    """All processes must end. What was stored must remain, and its checkpoint must resume."""
    confirmed_points = read_points(name)
    [entry] = nbdist.list_clusters()
    psutil.Process(entry.pid).kill()
    client.wait(HANG_TIMEOUT_SECONDS)
    if not nbdist.list_clusters():  # or a client that was still starting has made a new cluster
        wait_until(lambda: not list_soak_processes(), HANG_TIMEOUT_SECONDS)
    points, run = read_points(name), find_run(name)
    for rank, confirmed in confirmed_points.items():
        assert set(confirmed) <= set(points[rank]) <= set(expected_points[rank])
    assert not run or run.status in ("killed", "finished")
    client = start_client(f"{name}-resumed", *([run.id] if run else []))
    assert wait_for_weights(client, f"{name}-resumed") == expected_weights


def check_runs(run_count, seed):
    expected_weights = wait_for_weights(start_client("unbroken"), "unbroken")
    expected_points = read_points("unbroken")
    assert [len(points) for points in expected_points.values()] == [STEP_COUNT] * 2
    process_count, fault_counts = len(list_soak_processes()), Counter()
    for index in range(run_count):
        LOG_PATH.write_text("")
        rng = random.Random(f"{seed} {index}")
        faults = run_with_faults(f"run-{index}", rng, expected_points, expected_weights)
        assert len(list_soak_processes()) <= process_count, list_soak_processes()
        fault_counts.update(faults)
        notice_count = LOG_PATH.read_text().count("Restart ")
        print(
            f"run {index}: killed {', '.join(faults)}; {notice_count} restart notices", flush=True
        )
    print(f"{run_count} runs verified, with kills of {dict(fault_counts)}")


def run_kill_soak(run_count, seed):
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as directory,  # short enough for a socket
        chdir(directory),
        unittest.mock.patch.dict(
            os.environ, NBDIST_CLUSTER_DIRECTORY=directory, NBDIST_HOME=f"{directory}/home"
        ),
    ):
        try:
            check_runs(run_count, seed)
        except BaseException:
            print(LOG_PATH.read_text(), file=sys.stderr)
            raise
        finally:
            subprocess.run([sys.executable, "-m", "nbdist", "stop", "soak"], capture_output=True)
            try:
                wait_until(lambda: not list_soak_processes())
            finally:
                kill_processes(list_soak_processes())
