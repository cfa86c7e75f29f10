"""Runs a short version of tests/soak.py."""

import subprocess
import sys

import pytest
from soak_kills import run_kill_soak
from support import ROOT


@pytest.mark.slow
def test_short_soak_passes():
    output = subprocess.check_output(
        [sys.executable, ROOT / "tests/soak.py", "--cells=150", "--runs=0"], text=True
    )
    assert output.count("sums verified") == 3


@pytest.mark.slow
def test_short_kill_soak_passes():
    run_kill_soak(run_count=2, seed=0)
