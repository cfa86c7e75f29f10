"""A detached cluster's Slurm job outlives its kernel, but not its supervisor process."""

import socket

import psutil
import pytest
from support import Kernel, wait_until
from test_slurm import list_jobs
from testbed import assert_no_leaks

import nbdist
from nbdist.engine.process_tree import kill_processes, list_process_trees

pytestmark = pytest.mark.hosts


def test_job_outlives_the_kernel_and_ends_with_the_supervisor(cluster_registry, tmp_path):
    wait_until(lambda: not list_jobs(states="completing"), 90)
    with assert_no_leaks(30):
        with Kernel(tmp_path) as kernel:
            kernel.run_checked("%distributed start --launcher slurm -N 2 -p far --name a --detach")
            job_ids = list_jobs("%i")
            kill_processes(list_process_trees([kernel.process]))
        options = {"launcher": "slurm", "nodes": 2, "partition": "far"}
        cluster = nbdist.Cluster(name="a", detached=True, **options)
        assert (cluster.run(socket.gethostname), list_jobs("%i")) == (["b", "c"], job_ids)
        cluster.push(data=bytes(1_000_000))  # which the client streams to another host
        cluster.restart(keep=["data"])
        assert (cluster.pull("data", rank=1), list_jobs("%i")) == (bytes(1_000_000), job_ids)
        psutil.Process(nbdist.list_clusters()[0].pid).kill()
        wait_until(lambda: not list_jobs())
