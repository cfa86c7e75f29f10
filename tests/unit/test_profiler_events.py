"""Collectives as events of `torch.profiler`."""

from unittest import mock

import pytest

import nbdist

pytestmark = pytest.mark.slow


def test_collectives_are_recorded_only_while_a_profiler_is_active(start_cluster):
    def record_events():
        """Only rank 0 profiles, so its calls must still match those of rank 1."""
        import numpy as np
        import torch
        import torch.distributed as dist

        from nbdist.collectives.world import get_world
        from nbdist.torch.optim.overlap import OverlapTuner

        def profile_call(call):
            if nbdist.rank():
                return call()
            with torch.profiler.profile() as profiler:
                call()
            events = [event for event in profiler.events() if event.name.startswith("nbdist::")]
            assert all(event.time_range.elapsed_us() > 0 for event in events)
            return [event.name.removeprefix("nbdist::") for event in events]

        def call_directly():
            x = np.ones((2, 128), np.float32)
            assert (nbdist.allreduce(x) == 2).all()
            for collective in nbdist.broadcast, nbdist.allgather, nbdist.alltoall:
                collective(x)
            nbdist.reduce_scatter([x, torch.ones(2)])
            nbdist.barrier()
            nbdist.allreduce_async(x).wait()

        def call_backend():
            dist.all_reduce(torch.ones(3))
            dist.all_reduce(torch.ones(5), async_op=True).wait()
            dist.broadcast(torch.ones(7), 1)

        def call_new_group():
            nbdist.allreduce(np.ones(9), group=nbdist.new_group([0, 1]))
            nbdist.recv(0) if nbdist.rank() else nbdist.send(np.ones(11), 1)

        def profile_backward(overlap):
            model = torch.nn.Sequential(*(torch.nn.Linear(1500, 1500) for _ in range(2)))
            optimizer = nbdist.torch.DistributedOptimizer(  # with flat buckets, which can overlap
                torch.optim.SGD(model.parameters()), compression="bf16"
            )
            with mock.patch.object(OverlapTuner, "should_overlap", return_value=overlap):
                for _ in range(2):
                    events = profile_call(model(torch.ones(1500)).sum().backward)
                    optimizer.step()
                    optimizer.zero_grad()
            return events

        dist.init_process_group("nbdist")
        events = [profile_call(call) for call in (call_directly, call_backend, call_new_group)]
        events += [profile_backward(overlap=False), profile_backward(overlap=True)]
        nbdist.barrier()
        world = get_world()
        assert world.transport is world.member_transport
        assert world.spans_hosts or world.fast_path is world.transport
        return events

    with start_cluster(2) as cluster:
        direct, backend, new_group, backward, overlapped = cluster.run(record_events)[0]
    assert direct == [
        *(f"{name} (1,024 bytes)" for name in ("allreduce", "broadcast", "allgather", "alltoall")),
        "reduce_scatter (1,032 bytes)",
        "barrier",
        "allreduce_async (1,024 bytes)",
    ]
    assert backend == ["allreduce (12 bytes)", "allreduce_async (20 bytes)", "broadcast (28 bytes)"]
    assert {"allreduce (72 bytes)", "send (88 bytes)"} <= set(new_group)
    assert sum(name.startswith("allreduce (4,50") for name in backward) == 2
    assert any(name.startswith("allreduce_async (4,50") for name in overlapped)
