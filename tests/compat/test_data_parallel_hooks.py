"""Fails when a library changes what the implicit group and the sampler check rely on."""

import inspect

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import distributed as ddp
from torch.utils.data import DistributedSampler

from nbdist.compat import torch_data_parallel, torch_default_group
from nbdist.compat.datasets import get_dataset_fingerprint


def list_parameter_names(function):
    return list(inspect.signature(function).parameters)


@pytest.fixture
def default_group():
    if dist.is_initialized():
        dist.destroy_process_group()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_ddp_callback_follows_each_averaging(default_group, monkeypatch):
    for owner, name in (
        (ddp.DistributedDataParallel, "_post_forward"),
        (ddp._DDPJoinHook, "main_hook"),
    ):
        monkeypatch.setattr(owner, name, getattr(owner, name))  # restored afterwards
    gradients = []
    torch_data_parallel.call_after_ddp_averaging(
        lambda model: gradients.append(model.module.bias.grad.item())
    )
    model = ddp.DistributedDataParallel(torch.nn.Linear(1, 1))
    with model.no_sync():
        model(torch.ones(1)).backward()
    model(torch.ones(1)).backward()
    model.module(torch.ones(1)).backward()
    assert gradients == [2]


def test_new_group_reads_replaced_store(default_group, monkeypatch):
    c10d, store, backends = dist.distributed_c10d, dist.HashStore(), []
    monkeypatch.setattr(c10d, "_new_group_with_tag", c10d._new_group_with_tag)
    torch_default_group.call_before_new_group(backends.append)
    torch_default_group.set_default_store(store)
    c10d._get_process_group_store(dist.new_group(backend="gloo")).set("key", "value")
    assert (backends, store.num_keys() > 0) == (["gloo"], True)


def test_init_process_group_calls_back_through_imported_name(default_group):
    init_process_group, calls = dist.init_process_group, []
    torch_default_group.call_before_init_process_group(lambda: calls.append("called"))
    with pytest.raises(ValueError, match="twice"):
        init_process_group("gloo")
    assert calls == ["called"]


def test_distributed_sampler_signature():
    assert list_parameter_names(DistributedSampler)[:3] == ["dataset", "num_replicas", "rank"]


def test_accelerate_signatures():
    from accelerate import data_loader, state

    assert list_parameter_names(state.PartialState) == ["cpu", "kwargs"]
    assert list_parameter_names(data_loader.BatchSamplerShard.__init__)[1] == "batch_sampler"
    assert "__iter__" in vars(data_loader.DataLoaderShard)


def test_ignite_names():
    from ignite.distributed import utils
    from ignite.distributed.comp_models.native import _NativeDistModel

    assert {"create_from_context", "_compute_nproc_per_node"} <= vars(_NativeDistModel).keys()
    assert {"_set_model", "_SerialModel"} <= vars(utils).keys()


def test_dataset_fingerprint_changes_with_rows():
    import datasets

    data = datasets.Dataset.from_dict({"x": [1, 2]})
    assert get_dataset_fingerprint(data) != get_dataset_fingerprint(data.select([1, 0]))
    assert get_dataset_fingerprint([1, 2]) is None
