"""The simulated accelerator, against CPU torch as the oracle. It is activated only in children."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import simulated_accelerator

_CHECKS = Path(simulated_accelerator.__file__).with_name("checks")


def start_python(*arguments):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | simulated_accelerator.get_environment() | {"GLOO_SOCKET_IFNAME": "lo"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def collect_results(*processes):
    """Returns each process's exit status and output."""
    try:
        outputs = [process.communicate(timeout=180)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [(process.wait(), output) for process, output in zip(processes, outputs, strict=True)]


def test_environment_does_not_import_torch():
    program = "import sys, simulated_accelerator; assert 'torch' not in sys.modules"
    assert collect_results(start_python("-c", program)) == [(0, "")]


def test_single_process_behaviour():
    [(status, output)] = collect_results(start_python(_CHECKS / "single_process.py"))
    assert status == 0, output


def test_two_rank_behaviour(tmp_path):
    ranks = [start_python(_CHECKS / "two_ranks.py", rank, tmp_path / "store") for rank in (0, 1)]
    (first_status, first_output), (second_status, second_output) = collect_results(*ranks)
    assert second_status == 0, first_output + second_output
    assert "simccl watchdog" in first_output, first_output
    assert first_status == -signal.SIGABRT
