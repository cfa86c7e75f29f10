"""Which device a rank uses, and where the tensors that it sends or logs arrive."""

import pytest
import torch
from support import get_failures

import nbdist

SIZE = 3


@pytest.fixture(scope="module")
def cluster(start_device_cluster):
    with start_device_cluster(SIZE, device_count=2) as cluster:
        cluster.execute("""
            assert not torch.get_device_module(device).is_initialized()
            nbdist.torch.init()
            mesh = dist.init_device_mesh(device, (nbdist.size(),))
        """)
        yield cluster.options(timeout=40)


def test_ranks_share_devices_round_robin_after_mesh_creation(cluster, device_type):
    device_count = cluster.run(lambda: torch.accelerator.device_count())[0]
    expected = [f"{device_type}:{rank % device_count}" for rank in range(SIZE)]
    cluster.execute("names = str(torch.ones(1, device=device).device), str(nbdist.torch.device())")
    assert cluster.pull("names") == [(name, name) for name in expected]


def test_dtensor_is_logged_as_its_item(cluster):
    cluster.execute("""
        from torch.distributed.tensor import DTensor, Replicate, Shard
        x = DTensor.from_local(torch.full((2,), r + 1.0, device=device), mesh, [Shard(0)])
        nbdist.log(total=x.sum().redistribute(mesh, [Replicate()]), part=x.to_local().sum())
    """)
    assert nbdist.last_run().latest("total") == {0: 12, 1: 12, 2: 12}
    assert nbdist.last_run().latest("part") == {0: 2, 1: 4, 2: 6}


@pytest.mark.parametrize("call", ["nbdist.allreduce(x)", "dist.all_reduce(x)"])
def test_cpu_tensor_against_device_tensor_is_mismatch(cluster, device_type, call):
    failures = get_failures(cluster, f"x = torch.ones(2, device='cpu' if r else device)\n{call}")
    assert [failure.name for failure in failures.values()] == ["MismatchError"] * SIZE
    assert f"float32[2] on {device_type}:0" in failures[1].message
    assert "float32[2] on cpu" in failures[1].message


def test_messages_and_objects_arrive_on_receiver_device(cluster, device_type):
    def exchange_tensors():
        x, sent = torch.arange(3.0, device=device_type) + nbdist.rank(), None
        if nbdist.rank() < 2:
            sent = nbdist.recv(0) if nbdist.rank() else nbdist.send([x, x.cpu()], 1)
        broadcast_result = nbdist.broadcast_object([x, x[1:]])
        broadcast_result[1] += 10
        return [(t.device == x.device, t.tolist()) for t in (*(sent or ()), broadcast_result[0])]

    assert cluster.run(exchange_tensors)[1] == [
        (True, [0, 1, 2]),
        (False, [0, 1, 2]),
        (True, [0, 11, 12]),
    ]


def test_backward_wait_is_interruptible(cluster):
    cluster.execute("""
        weight = torch.nn.Parameter(torch.zeros(1, device=device))
        optimizer = nbdist.torch.DistributedOptimizer(torch.optim.SGD([weight], 1))
    """)
    failures = get_failures(cluster, "nbdist.recv(0) if r else weight.backward()")
    assert [failure.name for failure in failures.values()] == ["PeerError"] * SIZE
    cluster.execute("optimizer.zero_grad(); (weight * r).backward(); optimizer.step()")
    assert cluster.pull("weight") == [-1] * SIZE


def test_trial_keeps_its_ranks_device(cluster, device_type):
    def select_local_device(_):
        torch.accelerator.set_device_index(nbdist.local_rank())
        return torch.ones(1, device=device_type).device.index

    device_count = cluster.run(lambda: torch.accelerator.device_count())[0]
    sweep = nbdist.run_sweep(
        lambda index: (select_local_device(index), nbdist.torch.device().index),
        {"index": range(SIZE)},
        cluster=cluster,
    )
    expected = [(rank % device_count,) * 2 for rank in range(SIZE)]
    assert sorted(tuple(run.result) for run in sweep.runs) == sorted(expected)


@pytest.mark.slow
def test_trial_connects_stock_group_on_its_ranks_devices(start_device_cluster, device_type):
    def sum_ranks(index):
        local_device = torch.device(device_type, nbdist.local_rank())
        library = torch.distributed.get_default_backend_for_device(local_device)
        torch.distributed.init_process_group(library, device_id=local_device)
        torch.distributed.all_reduce(x := torch.ones(1, device=device_type))
        return x.device.index, x.item()

    with start_device_cluster(4) as cluster:
        if cluster.run(lambda: torch.accelerator.device_count())[0] < 4:
            pytest.skip("needs four devices")
        sweep = nbdist.run_sweep(sum_ranks, {"index": [0, 1]}, ranks_per_trial=2, cluster=cluster)
    assert sorted(tuple(run.result) for run in sweep.runs) == [(0, 2), (2, 2)]


def test_trial_refuses_parameter_on_another_ranks_device(cluster, device_type):
    def create_model(index):
        torch.nn.Linear(1, 1).to(f"{device_type}:{nbdist.local_rank()}")

    if cluster.run(lambda: torch.accelerator.device_count())[0] < 2:
        pytest.skip("needs two devices")
    sweep = nbdist.run_sweep(create_model, {"index": range(SIZE)}, cluster=cluster)
    assert sorted(run.status for run in sweep.runs) == ["failed", "finished", "finished"]


@pytest.mark.slow
@pytest.mark.parametrize("device_count", [1, 4])
def test_training_across_hosts_matches_arithmetic(start_device_cluster, monkeypatch, device_count):
    monkeypatch.setenv("MPIR_CVAR_NUM_CLIQUES", "2")
    with start_device_cluster(2, device_count) as cluster:
        cluster.execute("""
            assert nbdist.collectives.world.get_world().spans_hosts
            weight = torch.nn.Parameter(torch.full((3,), float(r), device=device))
            optimizer = nbdist.torch.DistributedOptimizer(torch.optim.SGD([weight], 1))
            (weight * (r + 1)).sum().backward()
            optimizer.step()
        """)
        assert [weight.tolist() for weight in cluster.pull("weight")] == [[-1.5] * 3] * 2


def test_checkpoint_restores_device_generator_and_values(cluster):
    cluster.execute("""
        nbdist.torch.save_checkpoint(average=torch.full((2,), r + 1.0, device=device))
        expected = torch.rand(4, device=device)
        average = nbdist.torch.load_checkpoint()["average"]
        assert torch.rand(4, device=device).equal(expected)
        assert average.device == expected.device
    """)
    assert [average[0] for average in cluster.pull("average")] == [1, 2, 3]


@pytest.mark.slow
def test_accelerate_sees_all_ranks(cluster):
    cluster.execute("import accelerate; process_count = accelerate.Accelerator().num_processes")
    assert cluster.pull("process_count") == [SIZE] * SIZE


@pytest.mark.slow
def test_kept_variables_return_to_device(start_device_cluster):
    with start_device_cluster(2) as cluster:
        cluster.execute("x = torch.full((2,), r + 1.0, device=device); name = str(x.device)")
        assert [x.device.type for x in cluster.pull("x")] == ["cpu", "cpu"]
        cluster.restart(keep=["x", "name"])
        cluster.execute("assert (str(x.device), x[0].item()) == (name, nbdist.rank() + 1)")
