"""Fails when torch changes what nbdist.compat.torch_training relies on."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch.amp.grad_scaler import GradScaler
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.nn.parallel import DistributedDataParallel as DDP

from nbdist.compat import torch_training


@pytest.fixture(autouse=True)
def _restore_patched_names(monkeypatch):
    for cls, names in (
        (DDP, ["__init__", "_ddp_init_helper", "_pre_forward"]),
        (FSDPState, ["init", "_root_post_backward_final_callback"]),
        (GradScaler, ["unscale_", "step"]),
    ):
        for name in names:
            monkeypatch.setattr(cls, name, vars(cls)[name])


@pytest.fixture
def network(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
    dist.destroy_process_group()


def test_init_callback_sees_constructed_and_copied_models(network):
    models = []
    torch_training.call_after_ddp_init(models.append)
    model = DDP(network)
    model_copy = copy.deepcopy(model)
    assert models == [model, model_copy]


def test_context_surrounds_only_a_constructor_that_broadcasts(network):
    calls = []
    torch_training.surround_ddp_broadcast(lambda *arguments: nullcontext(calls.append(arguments)))
    DDP(network, init_sync=False)
    DDP(network, process_group=dist.group.WORLD)
    assert calls == [(network, dist.group.WORLD)]


def test_forward_callback_sees_direct_calls(network):
    models, model = [], DDP(network)
    torch_training.call_before_ddp_forward(models.append)
    model.forward(torch.ones(2))
    assert models == [model]


def test_communication_hooks_are_listed(network):
    model = DDP(network)
    model.register_comm_hook(None, allreduce_hook)
    assert torch_training.list_ddp_hooks(model) == [allreduce_hook]


def test_reducer_reset_discards_unfinished_backward(network):
    model = DDP(network)
    hook = model.module[0].weight.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(torch.ones(2)).backward()
    hook.remove()
    with pytest.raises(RuntimeError, match="finished reduction"):
        model(torch.ones(2))
    torch_training.reset_ddp_reducer(model)
    model(torch.ones(2)).backward()


def test_fsdp_iteration_is_described_and_reset(network):
    modules, mesh = [], dist.device_mesh.init_device_mesh("cpu", (1,))
    torch_training.call_on_fully_shard(modules.append)
    fully_shard(network, mesh=mesh)
    assert modules == [network]
    parameters = list(network.parameters())
    network[1].register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        network(torch.ones(2))
    assert torch_training.describe_fsdp_iteration(network) is None
    assert list(map(id, torch_training.list_sharded_parameters(network))) == [*map(id, parameters)]
    torch_training.reset_fsdp_iteration(network)
    assert torch_training.describe_fsdp_iteration(network) == [False]


def test_fsdp_reduction_and_ignored_parameters_are_found(network):
    modules, bias = [], network[0].bias
    torch_training.call_after_fsdp_reduction(modules.append)
    fully_shard(network, mesh=dist.device_mesh.init_device_mesh("cpu", (1,)), ignored_params={bias})
    for is_reduced in False, True:
        network.set_requires_gradient_sync(is_reduced)
        loss = network(torch.ones(2))
        assert list(map(id, torch_training.list_ignored_parameters(network))) == [id(bias)]
        loss.backward()
    assert modules == [network]


def test_scaler_callback_precedes_unscaling():
    calls, scaler, weight = [], GradScaler("cpu", 4.0), torch.ones((), requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    torch_training.call_before_unscaling(
        lambda *arguments: calls.append((*arguments, weight.grad.item()))
    )
    scaler.scale(weight).backward()
    scaler.unscale_(optimizer)
    scaler.step(optimizer)
    assert calls == [(scaler, optimizer, 4), (scaler, optimizer, 1)]
