"""Fails when torch changes what nbdist.compat.torch_distributed and the backend rely on."""

import importlib

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel as DDP

from nbdist.compat import torch_distributed


@pytest.fixture(autouse=True)
def _restore_patched_names(monkeypatch):
    monkeypatch.setattr(Join, "notify_join_context", vars(Join)["notify_join_context"])
    handlers = importlib.import_module("torch.distributed.rendezvous")._rendezvous_handlers
    monkeypatch.setitem(handlers, "env", handlers["env"])


@pytest.fixture
def model(process_group):
    return DDP(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)))


def test_ddp_receives_native_join_work(model, monkeypatch):
    waits = []

    class PythonWork(dist.Work):
        def wait(self):
            waits.append(self)

        def get_future(self):
            future = torch.futures.Future()
            future.set_result([torch.tensor([4.0])])  # the number of ranks that have not joined
            return future

    monkeypatch.setattr(Join, "notify_join_context", staticmethod(lambda _: PythonWork()))
    torch_distributed.convert_join_work_to_native(PythonWork)
    model.join_hook(divide_by_initial_world_size=False)
    model(torch.ones(2)).backward()
    assert (len(waits), model.module[1].bias.grad.item()) == (1, 0.25)


def test_env_rendezvous_uses_handler_or_falls_back():
    first_result, second_result = (dist.HashStore(), 0, 2), (dist.HashStore(), 1, 2)
    torch_distributed.override_env_rendezvous(lambda _: first_result)
    torch_distributed.override_env_rendezvous(
        lambda url: second_result if "rank=1" in url else None
    )
    assert next(dist.rendezvous("env://", rank=1, world_size=2)) == second_result
    assert next(dist.rendezvous("env://", rank=0, world_size=2)) == first_result


def test_process_group_is_registered_until_destroyed(process_group):
    subgroup = dist.new_group([0])
    assert torch_distributed.is_process_group_registered(subgroup)
    dist.destroy_process_group(subgroup)
    assert not torch_distributed.is_process_group_registered(subgroup)


def test_private_members_that_the_backend_overrides_exist():
    assert {"_device_types", "_get_backend"} <= set(dir(dist.ProcessGroup))
    assert "_source_rank" in dir(dist.Work)
