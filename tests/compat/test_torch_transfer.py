"""The private names of FSDP2, DeviceMesh and DDP on which pulls and restarts rely."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from nbdist.compat import torch_sharding
from nbdist.compat.torch_training import restore_ddp


@pytest.fixture(autouse=True)
def _use_process_group():
    dist.init_process_group("fake", rank=0, world_size=2)
    yield
    dist.destroy_process_group()


def test_fsdp_call_is_described_and_its_state_is_removed():
    root = init_device_mesh("cpu", (1, 2), mesh_dim_names=("outer", "inner"))
    assert torch_sharding.get_root_mesh(root["inner"]) is root
    model = torch.nn.Linear(2, 2)
    plain_state = copy.deepcopy(vars(model))
    fully_shard(model, mesh=root["inner"], reshard_after_forward=False)
    model.set_gradient_divide_factor(5)
    call = torch_sharding.describe_fsdp_call(model)
    assert call["placements"][0][0] is model.weight
    assert call["options"]["reshard_after_forward"] is False
    assert call["settings"]["gradient_divide_factor"] == 5
    assert torch_sharding.get_unsharded_class(model) is torch.nn.Linear
    state = torch_sharding.remove_sharding_state(vars(model), "torch.distributed.fsdp")
    assert state | {"_parameters": None} == plain_state | {"_parameters": None}


def test_restored_ddp_has_its_communication_hook():
    model = DistributedDataParallel(torch.nn.Linear(1, 1), init_sync=False)
    model.register_comm_hook(None, noop_hook)
    restored = object.__new__(DistributedDataParallel)
    restore_ddp(restored, model.__getstate__())
    with pytest.raises(RuntimeError, match="only be called once"):
        restored.register_comm_hook(None, noop_hook)
