"""Jobs with their own world, on one of a cluster's hosts or across them."""

import os
import socket

import optuna
import pytest
from own_world_support import check_placements, run_own_world

import nbdist

pytestmark = pytest.mark.hosts


def test_own_world_may_span_hosts():
    code = """
import os, socket
if nbdist.rank() == 0:
    server = socket.create_server(("", int(os.environ["MASTER_PORT"])))
nbdist.barrier()
socket.create_connection((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))).close()
assert len(set(nbdist.allgather_object(socket.gethostname()))) == 2
if nbdist.rank() == 0:
    server.close()
"""
    with nbdist.Cluster(hosts="a:1,b:2") as cluster:
        check_placements(cluster, [1, 2], [0, 2])
        run_own_world(cluster, [0, 2], code)
        with pytest.raises(nbdist.CellError, match="cannot complete: rank 1 died"):
            run_own_world(cluster, [0, 2], "os._exit(1) if nbdist.rank() else nbdist.barrier()")
        run_own_world(cluster, [0, 1], "assert nbdist.allreduce(1) == 2")


def test_sweep_and_map_span_hosts():
    def list_hosts(slope):
        for step in range(8):
            nbdist.log(loss=slope * nbdist.allreduce(step, op="mean"))
        if slope == -2 and nbdist.rank() == 1:
            os._exit(1)
        return "".join(nbdist.allgather_object(socket.gethostname()))

    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=2.5))
    with nbdist.Cluster(hosts="a:1,b:2") as cluster:
        assert cluster.map(list_hosts, [0, 0], ranks_per_task=2) == ["bb", "bb"]
        assert cluster.options(ranks=[0, 2]).map(list_hosts, [0], ranks_per_task=2) == ["ab"]
        options = {"minimize": "loss", "prune": True, "study": study, "ranks_per_trial": 2}
        space = {"slope": [0, -2, 1, -1]}
        sweep = nbdist.run_sweep(list_hosts, space, cluster=cluster, **options)
    assert [run.status for run in sweep.runs] == ["finished", "failed", "pruned", "finished"]
    assert [run.result for run in sweep.runs] == ["bb", None, None, "ab"]
    assert [len(sweep.runs[2].read_points(("loss", rank))) // 3 for rank in (0, 1)] == [4, 4]
