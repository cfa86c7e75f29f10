"""A job that ends, or is interrupted, during `async_save` leaves a complete checkpoint."""

import threading

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import nbdist
from nbdist.collectives import stop_points
from nbdist.protocol.jobs import InterruptRequest

pytestmark = [pytest.mark.slow, pytest.mark.one_host]


@pytest.fixture(params=["nbdist", "gloo"])
def cluster(request, two_rank_cluster):
    backend = request.param
    two_rank_cluster.execute("import nbdist.torch")
    two_rank_cluster.run(lambda: dist.init_process_group(backend))
    yield two_rank_cluster
    two_rank_cluster.run(lambda: dist.destroy_process_group())


def create_state(value):
    return {name: torch.full([2], value) for name in "abcd"}


def assert_complete(directory):
    dcp.load(loaded := create_state(0.0), checkpoint_id=directory, no_dist=True)
    torch.testing.assert_close(loaded, create_state(1.0))


def test_job_waits_for_save(cluster, tmp_path):
    def start_save():
        dcp.async_save(create_state(1.0), checkpoint_id=tmp_path)

    cluster.run(start_save)
    assert_complete(tmp_path)


def test_interrupt_waits_for_save(cluster, tmp_path):
    def interrupt_save():
        job_id = nbdist.collectives.world.get_world().host.state_table.job_id
        has_returned = threading.Event()

        class InterruptingPlanner(dcp.DefaultSavePlanner):
            def finish_plan(self, plan):
                has_returned.wait()
                stop_points.policy.request_stop(InterruptRequest(job_id, is_immediate=True))
                return super().finish_plan(plan)

        planner = InterruptingPlanner()
        dcp.async_save(create_state(1.0), checkpoint_id=tmp_path, planner=planner)
        has_returned.set()
        threading.Event().wait()

    with pytest.raises(nbdist.CellError, match="KeyboardInterrupt"):
        cluster.run(interrupt_save)
    assert_complete(tmp_path)
