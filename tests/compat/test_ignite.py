"""Fails when Ignite changes what nbdist.compat.ignite relies on."""

import pytest
import torch
from ignite.distributed import auto, utils
from ignite.distributed.comp_models import native

from nbdist.compat.ignite import patch_auto_model


@pytest.fixture
def ddp_calls(monkeypatch):
    """Simulates two ranks on the backend "nbdist", and records the options passed to DDP."""
    calls = []
    monkeypatch.setattr(auto, "idist", utils)  # unpatched, whichever tests have run before
    monkeypatch.setattr(auto, "idist_native", native)
    monkeypatch.setattr(utils, "get_world_size", lambda: 2)
    monkeypatch.setattr(utils, "backend", lambda: "nbdist")
    monkeypatch.setattr(
        torch.nn.parallel, "DistributedDataParallel", lambda _, **options: calls.append(options)
    )
    return calls


def test_auto_model_wraps_only_after_patch(ddp_calls):
    auto.auto_model(torch.nn.Identity())
    assert ddp_calls == []
    patch_auto_model("nbdist", lambda: 0)
    auto.auto_model(torch.nn.Identity())
    assert len(ddp_calls) == 1


def test_auto_model_maps_local_rank_to_existing_gpu(ddp_calls, monkeypatch):
    monkeypatch.setattr(utils, "device", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    patch_auto_model("nbdist", lambda: 3)
    auto.auto_model(torch.nn.Identity())
    assert ddp_calls == [{"device_ids": [1]}]
