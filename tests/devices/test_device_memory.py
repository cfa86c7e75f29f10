"""Device memory: what nbdist adds to it, and running out of it."""

import gc
import os

import pytest
import torch
from support import get_failures
from torch import nn

import nbdist
from nbdist.collectives.transports.device import plans
from nbdist.torch.optim import flat_bucket

LAYER_COUNT, WIDTH = 32, 256
MODEL_BYTES = LAYER_COUNT * WIDTH * WIDTH * 4


@pytest.fixture(scope="module")
def cluster(start_device_cluster):
    with start_device_cluster(2) as cluster:
        cluster.run(scale_buffers_to_model)
        yield cluster.options(timeout=60)


def scale_buffers_to_model():
    plans.BATCH_BYTES = flat_bucket._GPU_BUCKET_BYTES = MODEL_BYTES // 16


def measure_peak_bytes(function):
    gc.collect()
    torch.accelerator.reset_peak_memory_stats()
    initial_bytes = torch.accelerator.memory_allocated()
    function()
    return torch.accelerator.max_memory_allocated() - initial_bytes


def create_model():
    torch.manual_seed(nbdist.rank())
    layers = [nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYER_COUNT)]
    return nn.Sequential(*layers).to(os.environ["DEVICE"])


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("batch_size", [1, 512])  # the peak is of gradients, or of activations
def test_wrapped_training_needs_no_second_model(cluster, is_frozen, batch_size):
    def train_model(wrap_optimizer):
        model = create_model()
        model[:-1].requires_grad_(not is_frozen)
        optimizer = wrap_optimizer(torch.optim.SGD(model.parameters()), model)
        for _ in range(6):
            optimizer.zero_grad()
            x = torch.ones(batch_size, WIDTH, device=os.environ["DEVICE"])
            nn.Sequential(*(part for layer in model for part in (layer, nn.Tanh())))(
                x
            ).sum().backward()
            optimizer.step()

    def measure_extra_bytes():
        train_model(lambda optimizer, _: optimizer)  # allocates libraries' workspaces
        plain_bytes = measure_peak_bytes(lambda: train_model(lambda optimizer, _: optimizer))
        assert plain_bytes > MODEL_BYTES
        wrap_optimizer = nbdist.torch.DistributedOptimizer
        return measure_peak_bytes(lambda: train_model(wrap_optimizer)) - plain_bytes

    assert max(cluster.run(measure_extra_bytes)) < MODEL_BYTES / 3


def test_broadcast_of_optimizer_state_needs_no_second_state(cluster):
    def run_on_rank():
        model = create_model()
        optimizer = torch.optim.Adam(model.parameters(), lr=1 + nbdist.rank())
        for index, parameter in enumerate(model.parameters()):
            if index or not nbdist.rank():  # rank 1 lacks the first parameter's state
                parameter.grad = torch.full_like(parameter, 10 + nbdist.rank())
        optimizer.step()
        optimizer.state["step_count"] = torch.tensor(nbdist.rank())
        peak_bytes = measure_peak_bytes(lambda: nbdist.torch.broadcast_optimizer_state(optimizer))
        assert peak_bytes < MODEL_BYTES / 3
        assert optimizer.state["step_count"] == 0
        averages = [optimizer.state[parameter]["exp_avg"] for parameter in model.parameters()]
        return torch.stack(averages).unique().tolist(), optimizer.param_groups[0]["lr"]

    assert cluster.run(run_on_rank) == [([pytest.approx(1)], 1)] * 2


def test_out_of_memory_releases_peers_and_smaller_batch_runs(cluster):
    cluster.execute("""
        weight = torch.nn.Parameter(torch.zeros(1, device=device))
        optimizer = nbdist.torch.DistributedOptimizer(torch.optim.SGD([weight], 1))
        if device == "sim":
            torch.sim.set_memory_limit(1 << 28)
        free_bytes, _ = torch.accelerator.get_memory_info()
        initial_bytes = torch.accelerator.memory_allocated()

        def run_step(extra_bytes):
            optimizer.zero_grad()
            activations = weight * torch.full((1 << 20,), r + 1.0, device=device)
            (lambda: activations.new_empty(extra_bytes, dtype=torch.uint8))()
            activations.mean().backward()
            optimizer.step()
    """)
    failures = get_failures(cluster, "run_step(2 * free_bytes * r)")
    assert [failure.name for failure in failures.values()] == ["PeerError", "OutOfMemoryError"]
    cluster.execute("pinned_bytes = torch.accelerator.memory_allocated() - initial_bytes")
    assert max(cluster.pull("pinned_bytes")) < 1 << 20
    cluster.execute("run_step(0)")
    assert cluster.pull("weight") == [-1.5, -1.5]


def test_recovery_without_free_memory_succeeds_once_memory_is_freed(cluster, device_type):
    if device_type != "sim":
        pytest.skip("needs an exact memory limit")
    cluster.execute("""
        weight = torch.nn.Parameter(torch.zeros(1 << 18, device=device))
        optimizer = nbdist.torch.DistributedOptimizer(torch.optim.Adam([weight], 1))
        cache = torch.empty(1 << 22, device=device)
        weight.sum().backward()
        if r:
            torch.sim.set_memory_limit(torch.accelerator.memory_allocated() + weight.nbytes + 999)
    """)
    assert get_failures(cluster, "optimizer.step()")[1].name == "OutOfMemoryError"
    assert "with `--ranks 1`" in get_failures(cluster, "pass")[1].traceback
    cluster.options(ranks=[1]).execute("del cache")
    cluster.execute("optimizer.step(); torch.sim.set_memory_limit(1 << 30)")
    torch.testing.assert_close(cluster.pull("weight"), [torch.full([1 << 18], -2.0)] * 2)
