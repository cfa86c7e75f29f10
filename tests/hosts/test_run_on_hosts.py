"""`nbdist run` and `restart(keep_all=True)` on several hosts."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import wait_until

import nbdist

pytestmark = pytest.mark.hosts


@pytest.mark.parametrize("options", ["--hosts a,b", "--launcher slurm --nodes 2 -n 2"])
def test_script_runs_on_hosts_and_frees_its_nodes(options):
    source = """\
import os, socket, sys, nbdist
assert os.environ["OMP_NUM_THREADS"] and sys.argv == ["train.py", "a b"]
assert len(set(nbdist.allgather_object(socket.gethostname()))) == 2
sys.exit(3)
"""
    Path("train.py").write_text(source)
    command = [sys.executable, "-m", "nbdist", "run", *options.split(), "train.py", "a b"]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=60)
    assert (result.returncode, b"Traceback" in result.stderr) == (3, False), result
    wait_until(lambda: not subprocess.check_output(["squeue", "-h"]))


def test_remote_death_reports_memory_and_keeps_variables():
    with nbdist.Cluster(hosts="a,b") as cluster:
        cluster.push(data=np.arange(50_000))
        cluster.execute("import os; own = nbdist.rank()")
        with pytest.raises(nbdist.CellError, match=r"memory use peaked at 0\.(?!00)"):
            cluster.execute("if own == 0: os.kill(os.getpid(), 9)")
        cluster.restart(keep_all=True)
        cluster.execute("assert len(data) == 50_000 and (nbdist.rank() == 0 or own == 1)")
