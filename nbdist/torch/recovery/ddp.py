"""The replicas of DistributedDataParallel (DDP), on any backend."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from nbdist.collectives import broadcast_object
from nbdist.collectives import world as world_module
from nbdist.collectives.group import Group, create_subgroup
from nbdist.collectives.world import get_world
from nbdist.compat import torch_training
from nbdist.compat.torch import disable_dynamo
from nbdist.system.allocator import retain_freed_memory

from ..backend.process_group import ProcessGroup
from ..state import broadcast_optimizer_state, broadcast_parameters, get_named_tensors, is_sharded
from .base import ReplicatedState
from .copies import update_copies
from .optimizers import track_updates

# Other hooks, such as post-local SGD's, may let the weights differ.
_AVERAGING_HOOK_MODULES = ("default_hooks", "powerSGD_hook", "quantization_hooks")


class DdpReplica(ReplicatedState):
    def __init__(self, model: DistributedDataParallel) -> None:
        ranks = sorted(dist.get_process_group_ranks(model.process_group))
        self._host = get_world().host
        self._failed_job_count = self._host.failed_job_count
        super().__init__(model, f"DistributedDataParallel({type(model.module).__name__})", ranks)

    @property
    def weights_agree(self) -> bool:
        hooks = torch_training.list_ddp_hooks(self.get_owner())
        return all(hook.__module__.endswith(_AVERAGING_HOOK_MODULES) for hook in hooks)

    def get_weights(self) -> dict[str, Tensor]:
        return self._select_replicated(dict(self.get_owner().module.named_parameters()))

    def prepare_forward(self) -> None:
        """Resets the reducer after a failed job. Until now, a backward pass could still follow."""
        if self._failed_job_count != self._host.failed_job_count and torch.is_grad_enabled():
            torch_training.reset_ddp_reducer(self.get_owner())
            self._failed_job_count = self._host.failed_job_count

    def discard_iteration(self, group: Group) -> None:
        model, self._failed_job_count = self.get_owner(), -1
        # It decides whether the next forward pass broadcasts the buffers.
        model.require_forward_param_sync = broadcast_object(
            model.require_forward_param_sync, group.ranks[0], group=group
        )

    def broadcast_state(self, optimizers: list[Optimizer], root: int, group: Group) -> None:
        tensors = self._select_replicated(get_named_tensors(self.get_owner().module))
        broadcast_parameters(tensors, root, group=group)
        for optimizer in optimizers:
            if not type(optimizer).__module__.startswith("torch.distributed"):  # not sharded
                broadcast_optimizer_state(optimizer, root, group=group)

    def _select_replicated(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        ignored_names = self.get_owner().parameters_to_ignore
        return {
            name: tensor
            for name, tensor in tensors.items()
            if name not in ignored_names and not is_sharded(tensor)
        }


_replicas = WeakKeyDictionary[DistributedDataParallel, DdpReplica]()


def register_ddp_model(model: DistributedDataParallel) -> None:
    if isinstance(model.process_group, ProcessGroup):
        retain_freed_memory()
    if is_torch_world_shared():
        _install_forward_hook()
        track_updates()
        _replicas[model] = DdpReplica(model)


@contextmanager
def update_ddp_copies(module: Module, process_group: Any) -> Iterator[None]:
    """Surrounds DDP's constructor, which broadcasts the weights of the group's first rank."""
    if not (isinstance(module, Module) and is_torch_world_shared()):
        yield
        return
    world, ranks = get_world(), dist.get_process_group_ranks(process_group or dist.group.WORLD)
    group = world if len(ranks) == world.size else create_subgroup(world.host, sorted(ranks))
    with update_copies(get_named_tensors(module), ranks[0], group):
        yield


def is_torch_world_shared() -> bool:
    """Whether torch.distributed numbers the same processes as nbdist does."""
    world = world_module.current_world
    return bool(world and dist.is_initialized() and dist.get_world_size() == world.size)


@functools.cache
def _install_forward_hook() -> None:
    @disable_dynamo
    def prepare_forward(model: DistributedDataParallel) -> None:
        if replica := _replicas.get(model):
            replica.prepare_forward()

    torch_training.call_before_ddp_forward(prepare_forward)
