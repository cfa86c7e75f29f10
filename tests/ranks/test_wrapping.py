"""Constructing, pickling and freeing a `DistributedOptimizer`, and its errors."""

import gc
import pickle
import pkgutil
import weakref

import pytest
import torch
from support import get_failures
from torch import nn

import nbdist
from nbdist.serialization import pickling


@pytest.mark.cpu
def test_rewrapping_leaves_one_reduction_per_step(two_rank_cluster):
    def run_on_rank():
        model = nn.Linear(2, 2)
        for _ in range(3):
            optimizer = nbdist.torch.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1))
        transport = nbdist.collectives.world.get_world().transport
        initial_call_count = transport.call_count
        model(torch.ones(2)).sum().backward()
        reduction_count = transport.call_count - initial_call_count
        optimizer.step()
        return reduction_count, transport.call_count - initial_call_count

    # step() adds two calls, which compare hyperparameters and weight checksums.
    assert two_rank_cluster.run(run_on_rank) == [(1, 3)] * 2


def test_wrapping_broadcasts_optimizer_state(two_rank_cluster):
    def run_on_rank():
        weight = nn.Parameter(torch.zeros(1))
        inner = torch.optim.SGD([weight], lr=1 + nbdist.rank(), momentum=0.5)
        if nbdist.rank() == 0:
            weight.grad = torch.full((1,), 7.0)
            inner.step()
        optimizer = nbdist.torch.DistributedOptimizer(inner)
        return optimizer.param_groups[0]["lr"], optimizer.state[weight]["momentum_buffer"].item()

    assert two_rank_cluster.run(run_on_rank) == [(1, 7), (1, 7)]


def test_gradients_assigned_after_backward_are_averaged(two_rank_cluster):
    def run_on_rank():
        model = nn.Linear(1, 1, bias=False)
        optimizer = nbdist.torch.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1))
        model.weight.sum().backward()
        model.weight.grad = torch.full((1, 1), float(nbdist.rank()))
        optimizer.step()
        return model.weight.grad.item()

    assert two_rank_cluster.run(run_on_rank) == [0.5, 0.5]


def test_unreferenced_model_is_freed(two_rank_cluster):
    def run_on_rank():
        model = nn.Linear(2, 2)
        optimizer = nbdist.torch.DistributedOptimizer(torch.optim.Adam(model.parameters()), model)
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        weight = weakref.ref(model.weight)
        del model, optimizer
        gc.collect()
        return weight()

    assert two_rank_cluster.run(run_on_rank) == [None, None]


def test_pickle_rewraps_with_algorithm_state_only_during_restart(two_rank_cluster):
    def run_on_rank():
        inner = torch.optim.SGD([nn.Parameter(torch.zeros(1))], 1)
        optimizer = nbdist.torch.DistributedOptimizer(
            inner, algorithm="decentralized", communication_interval=5, backward_passes_per_step=2
        )
        optimizer.step()
        data = pickle.dumps(optimizer)
        assert type(pickle.loads(data)) is torch.optim.SGD
        token = pickling.is_restoring_world.set(True)
        try:
            restored = pickle.loads(data)
        finally:
            pickling.is_restoring_world.reset(token)
        pass_count = restored._replica.averager.options.backward_passes_per_step
        return restored.algorithm.steps, restored.algorithm.communication_interval, pass_count

    assert two_rank_cluster.run(run_on_rank) == [(1, 5, 2)] * 2


@pytest.mark.parametrize(
    "path",
    [
        "optimizer._restore",
        "batch_norm.SyncBatchNorm",
        "sampler.ShardedSampler",
        "algorithms.base.Algorithm",
        "algorithms.asynchronous.Asynchronous",
        "algorithms.bytegrad.ByteGrad",
        "algorithms.decentralized.Decentralized",
        "algorithms.gradient_allreduce.GradientAllreduce",
        "algorithms.low_precision.LowPrecisionDecentralized",
        "algorithms.qadam.QAdam",
    ],
)
def test_path_in_users_pickles_resolves(path):
    assert callable(pkgutil.resolve_name(f"nbdist.torch.{path}"))


def test_model_mismatch_error_names_parameter(two_rank_cluster):
    def run_on_rank():
        model = nn.Linear(2, 3 + nbdist.rank())
        nbdist.torch.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1), model)

    failure = get_failures(two_rank_cluster, run_on_rank)[1]
    assert failure.name == "MismatchError"
    assert "rank 1   weight: float32[4, 2]" in failure.message


def test_reductions_of_different_optimizers_mismatch(two_rank_cluster):
    def run_on_rank():
        models = [nn.Linear(2, 2), nn.Linear(2, 2)]
        optimizers = [torch.optim.SGD(model.parameters(), 1) for model in models]
        for optimizer in optimizers:
            nbdist.torch.DistributedOptimizer(optimizer)
        models[nbdist.rank()](torch.ones(2)).sum().backward()

    assert get_failures(two_rank_cluster, run_on_rank)[0].name == "MismatchError"


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("compression='int8'", "compression must be"),
        ("backward_passes_per_step=0", "backward_passes_per_step must be an integer >= 1, got 0"),
        ("aggregation_frequency=2", "unexpected keyword argument 'aggregation_frequency'"),
        ("backward_passes_per_step=1 + nbdist.rank()", "the ranks have different optimizers"),
        pytest.param(
            "model=torch.nn.Linear(1, 1, device=['cpu', 'meta'][nbdist.rank()])",
            "1] on meta",
            marks=pytest.mark.cpu,
        ),
    ],
)
def test_invalid_option_raises(two_rank_cluster, options, expected_message):
    code = f"nbdist.torch.DistributedOptimizer(torch.optim.SGD([torch.ones(1)], 1), {options})"
    assert expected_message in get_failures(two_rank_cluster, f"import torch\n{code}")[0].message


def test_backward_after_division_raises(two_rank_cluster):
    def run_on_rank():
        weight = nn.Parameter(torch.zeros(1))
        optimizer = nbdist.torch.DistributedOptimizer(
            torch.optim.SGD([weight], 1),
            backward_passes_per_step=2,
            average_aggregated_gradients=True,
        )
        for _ in range(4):
            (weight * 1).backward()
        optimizer.step()

    assert "already divided" in get_failures(two_rank_cluster, run_on_rank)[0].message
