"""The private names with which torch.distributed's state is set aside."""

import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from nbdist.compat.torch_world import suspend_process_groups


def create_dtensor():
    return distribute_tensor(torch.ones(2), init_device_mesh("cpu", (1,)), [Shard(0)])


def test_suspended_groups_return(process_group):
    outer, excepthook = create_dtensor() + 1, sys.excepthook
    with suspend_process_groups() as had_default_group:
        assert had_default_group
        assert not dist.is_initialized()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        assert not dist.distributed_c10d._world.pg_flight_recorder_hooks
        assert dist.group.WORLD.group_name != process_group.group_name
        assert (create_dtensor() + 1).device_mesh.get_group() is dist.group.WORLD
    assert dist.group.WORLD is process_group
    assert sys.excepthook is excepthook
    assert (outer + 1).device_mesh.get_group() is process_group
    assert dist.new_group().group_name == "1"
