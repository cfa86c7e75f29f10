"""`max_restarts` after the loss of a remote rank or host."""

from pathlib import Path

import pytest
from support import wait_until
from testbed import assert_no_leaks, inject_host_fault

import nbdist

pytestmark = pytest.mark.hosts
SETUP_CELL = "import os, numpy as np; data = np.full(100_000, nbdist.rank())"


def test_remote_rank_gets_its_own_variables_back():
    with assert_no_leaks(), nbdist.Cluster(hosts="a,b") as cluster:
        cluster.execute(SETUP_CELL)
        cluster.options(max_restarts=1).execute(
            "data += 1\n"
            "if nbdist.rank() and not os.path.exists('killed'): os.mkdir('killed'); os._exit(1)\n"
            "total = int(data.sum()); nbdist.barrier()"
        )
        assert cluster.pull("total") == [100_000, 200_000]


def test_slurm_replaces_a_lost_host():
    with assert_no_leaks(30), nbdist.Cluster(2, launcher="slurm", nodes=2) as cluster:
        cluster.execute(SETUP_CELL)
        lost_host = cluster.status()[1].host
        cluster.options(max_restarts=1).execute_in_background(
            "import socket; open('started', 'w').close()\n"
            f"while {lost_host!r} in nbdist.allgather_object(socket.gethostname()): pass\n"
            "total = int(data.sum())"
        )
        wait_until(Path("started").exists)
        with inject_host_fault("crash", lost_host):
            cluster.wait()
        assert cluster.pull("total") == [0, 100_000]
