"""Sweeps in a real kernel, across kernels, and under `nbdist run`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import Kernel, filter_alive, wait_until

import nbdist
from nbdist.engine.process_tree import kill_processes, list_process_trees

BLOCKING_SWEEP = """
import os, time, numpy as np, nbdist
data = np.ones(100_000)
def fit_model(x):
    with open("calls", "a") as file:
        file.write(str(x))
    while x == 2 and not os.path.exists("continue"):
        time.sleep(0.01)
    nbdist.log(loss=-x)
    return x * int(data.sum())
cluster = nbdist.current_cluster().options(ranks=[0])
space = {"x": [0, 1, 2, 3]}
sweep = nbdist.run_sweep(fit_model, space, minimize="loss", resume=True, cluster=cluster)
"""
RESULTS = "[run.result for run in nbdist.get_last_sweep().runs]"


def kill_kernel_in_third_trial(kernel):
    kernel.client.execute(BLOCKING_SWEEP)
    wait_until(lambda: len(nbdist.runs(status=["finished", "running"])) == 3, timeout=50)
    wait_until(lambda: len(nbdist.runs(status="finished")) == 2)
    wait_until(lambda: Path("calls").read_text() == "012")
    processes = list_process_trees([kernel.process])
    kill_processes(processes)
    wait_until(lambda: not filter_alive(processes))


@pytest.mark.slow
def test_cell_sweep_and_its_options(private_kernel):
    kernel = private_kernel
    kernel.run_checked("import nbdist\nspace, offset = {'lr': [3, 1, 2]}, 10")
    for line, text in [
        ("--sweep spce", "'spce' is not defined"),
        ("--sweep offset", "'offset' is a"),
        ("--minimize loss", "--minimize needs --sweep"),
        ("--sweep space --pull x", "--pull cannot be used"),
        ("--sweep space --profile", "--profile cannot be used"),
    ]:
        reply = kernel.run(f"%%distributed {line}\npass")
        assert (reply.error, text in reply.text) == ("UsageError", True), reply.text
    kernel.client.complete("%%distributed --sweep sp")
    assert kernel.client.get_shell_msg(timeout=20)["content"]["matches"] == ["space"]

    kernel.run_checked("%distributed start -n 2\nnbdist.start_run('open')")
    cell = "\nnbdist.log(loss=lr + offset + nbdist.size())"
    options = "--sweep space --minimize loss --push offset --name lr --ranks-per-trial 2 --resume"
    kernel.run_checked(f"%%distributed {options} --background{cell}")
    kernel.run_checked("%distributed wait\nbest = nbdist.get_last_sweep().best_run")
    assert kernel.evaluate_expression("best.name, best.latest('loss')") == (
        "lr trial 1 {0: 13.0, 1: 13.0}"
    )
    assert "completed 3" in kernel.run_checked(f"%%distributed {options}{cell}").text
    assert "the cell changed" in kernel.run_checked(f"%%distributed {options}{cell};0").text
    reply = kernel.run("%%distributed --sweep space\nprint(lr, space)")
    assert reply.error == "CellError"
    assert "`%distributed push space`" in reply.traceback

    kernel.run_checked("%%distributed\nimport time")
    cell = "%%distributed --sweep space --ranks 1\nif lr == 1: open('waiting', 'w'); time.sleep(99)"
    kernel.client.execute(cell, stop_on_error=False)
    wait_until(Path("waiting").exists)
    kernel.manager.interrupt_kernel()
    assert kernel.client.get_shell_msg(timeout=50)["content"]["status"] == "error"
    statuses = kernel.evaluate_expression("[r.status for r in nbdist.get_last_sweep().runs]")
    assert statuses == "['finished', 'interrupted']"
    kernel.assert_healthy()


@pytest.mark.slow
def test_nbdist_run_resumes_the_sweep_of_a_killed_kernel(private_kernel):
    private_kernel.run_checked("%distributed start -n 1")
    kill_kernel_in_third_trial(private_kernel)
    Path("continue").touch()
    sources = ["%distributed start -n 1", BLOCKING_SWEEP, f"print({RESULTS})"]
    cells = [{"cell_type": "code", "source": source} for source in sources]
    Path("sweep.ipynb").write_text(json.dumps({"cells": cells}))
    command = ["timeout", "100", sys.executable, "-m", "nbdist", "run", "sweep.ipynb"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "[0, 100000, 200000, 300000]" in result.stdout, result.stdout + result.stderr
    assert Path("calls").read_text() == "01223"


@pytest.mark.slow
@pytest.mark.one_host
def test_detached_sweep_outlives_its_kernel(cluster_registry, private_kernel, tmp_path):
    private_kernel.run_checked("%distributed start -n 1 --name tuning --detach")
    kill_kernel_in_third_trial(private_kernel)
    with Kernel(tmp_path) as kernel:
        kernel.run_checked("import nbdist\n%distributed attach")
        wait_until(lambda: "2 finished, 1 running" in kernel.run("%distributed status").text)
    Path("continue").touch()
    wait_until(lambda: len(nbdist.runs(status="finished")) == 4)
    with Kernel(tmp_path) as kernel:
        kernel.run_checked("import nbdist\n%distributed attach\nnbdist.get_last_sweep().wait()")
        assert kernel.evaluate_expression(RESULTS) == "[0, 100000, 200000, 300000]"
        kernel.run_checked(BLOCKING_SWEEP)
        assert kernel.evaluate_expression(RESULTS) == "[0, 100000, 200000, 300000]"
        assert kernel.evaluate_expression("sweep.best_run.params") == "{'x': 3}"
    assert Path("calls").read_text() == "0123"
