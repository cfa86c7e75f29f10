"""The state of an FSDP2 model, whose ranks share a schedule, and with HSDP also some shards."""

import functools
from collections import defaultdict
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nbdist.collectives import barrier, broadcast, broadcast_object
from nbdist.collectives.group import Group, create_subgroup
from nbdist.collectives.replicas import ReplicaStatus, ShardedStatus, Statuses, select_source_rank
from nbdist.collectives.world import get_world
from nbdist.compat import torch_training
from nbdist.compat.torch import get_tensor_version
from nbdist.compat.torch_storage import get_non_persistent_buffer_names

from ..partitions import check_partitions
from ..state import (
    broadcast_parameters,
    compute_checksum,
    is_plain_tensor,
    is_sharded,
    list_parameters,
)
from .base import ReplicatedState
from .ddp import is_torch_world_shared
from .optimizers import track_updates


class FsdpReplica(ReplicatedState):
    """It is constructed before `fully_shard` has sharded the parameters of its module."""

    _statuses: Statuses
    _sharded_status: ShardedStatus | None
    _checked_job_id = 0

    @property
    def ranks(self) -> tuple[int, ...]:
        if not self._ranks:
            self._reset_modification_tracking()  # the parameters exist by now
            self._signature = 0, "", 0  # the job that has sharded them may also have written them
            meshes = {weight.device_mesh for weight in self._shards}
            self._ranks = tuple(sorted({r for m in meshes for r in m.mesh.flatten().tolist()}))
        return self._ranks

    @property
    def weights_agree(self) -> bool:
        return False

    @torch.no_grad()
    def get_weights(self) -> dict[str, Any]:
        """Includes the plain tensors, so that a write to any of them counts as a modification."""
        model = self.get_owner()
        shards = torch_training.list_sharded_parameters(model)
        tensors = [
            *shards,
            *(shard.to_local() for shard in shards),
            *torch_training.list_ignored_parameters(model),
        ]
        return {f"tensor {i}": tensor for i, tensor in enumerate(tensors)} | _get_buffers(model)

    def get_status(self, with_checksum: bool) -> ReplicaStatus:
        status = super().get_status(with_checksum)
        if not with_checksum:
            return status
        self._sharded_status = self._sharded_status or self._compute_sharded_status()
        return status._replace(sharded=self._sharded_status)

    def check_first_partitions(self) -> None:
        """Compares the samplers once a job, and leaves later passes to the end of the job."""
        world = get_world()
        if self._checked_job_id != (job_id := world.host.state_table.job_id):
            self._checked_job_id = job_id
            if self.ranks == world.ranks:
                check_partitions(world)

    def is_updated_by(self, optimizer: Optimizer) -> bool:
        """Whether all ranks hold shards of this model, and `optimizer` updates some."""
        return self.ranks == get_world().ranks and not self._shard_ids.isdisjoint(
            map(id, list_parameters(optimizer))
        )

    def recover_state(self, statuses: Statuses, group: Group) -> None:
        self._statuses = statuses
        super().recover_state(statuses, group)

    def discard_iteration(self, group: Group) -> None:
        """A reset drops the gradients, so it is skipped if all ranks are between the same calls."""
        model = self.get_owner()
        unsharded_flags = torch_training.describe_fsdp_iteration(model)
        versions = [
            weight.grad is not None and 1 + get_tensor_version(weight.grad)
            for weight in torch_training.list_sharded_parameters(model)
        ]
        position = unsharded_flags, versions, self.get_progress()
        positions = group.exchange_objects(position, "the comparison of FSDP states")
        if unsharded_flags is None or positions != [position] * group.size:
            torch_training.reset_fsdp_iteration(model)

    def broadcast_state(self, optimizers: list[Optimizer], root: int, group: Group) -> None:
        """A shard that one rank holds keeps its value, even if the update itself has raised."""
        for ranks, weights in self._group_by_holders().items():
            if len(ranks) > 1:
                source = select_source_rank({rank: self._statuses[rank] for rank in ranks})
                _broadcast_shards(weights, optimizers, source, create_subgroup(group.host, ranks))
        broadcast_parameters(_get_buffers(self.get_owner()), root, group=group)

    def _reset_modification_tracking(self, may_block: bool = True) -> None:
        self._shards = torch_training.list_sharded_parameters(self.get_owner())
        self._shard_ids = set(map(id, self._shards))
        self._sharded_status = None
        super()._reset_modification_tracking(may_block)

    def _compute_signature(self, may_block: bool) -> tuple[int, str]:
        """Counts only the writes to DTensors, which all ranks must make alike."""
        write_count = sum(map(get_tensor_version, self._shards))
        return write_count, repr(super()._compute_signature(may_block))

    @torch.no_grad()
    def _compute_sharded_status(self) -> ShardedStatus:
        model, weights_by_holders = self.get_owner(), self._group_by_holders()
        replicated = {
            ranks: [weight.to_local() for weight in weights]
            for ranks, weights in weights_by_holders.items()
            if len(ranks) > 1
        }
        replicated.setdefault(self.ranks, []).extend(_get_buffers(model).values())
        return ShardedStatus(
            next(iter(weights_by_holders)),
            {ranks: _compute_plain_checksum(tensors) for ranks, tensors in replicated.items()},
            _compute_plain_checksum(torch_training.list_ignored_parameters(model)),
        )

    def _group_by_holders(self) -> dict[tuple[int, ...], list[Any]]:
        weights_by_holders = defaultdict(list)
        for weight in torch_training.list_sharded_parameters(self.get_owner()):
            weights_by_holders[_list_holder_ranks(weight)].append(weight)
        return weights_by_holders


_replicas = WeakKeyDictionary[Module, FsdpReplica]()


def register_sharded_module(module: Module) -> None:
    """A model is sharded from its leaves up, so `module` takes over from its descendants."""
    if is_torch_world_shared():
        track_updates()
        _install_hooks()
        for descendant in module.modules():
            _replicas.pop(descendant, None)
        _replicas[module] = FsdpReplica(module, f"fully_shard({type(module).__name__})", ranks=())


@functools.cache
def _install_hooks() -> None:
    def check_samplers(module: Module) -> None:
        if replica := _replicas.get(module):
            replica.check_first_partitions()

    def commit_update(optimizer: Optimizer, *_: object) -> None:
        """A shard has no replica to recover from, so no rank may update it if a peer has failed."""
        if not torch.compiler.is_compiling() and any(
            replica.is_updated_by(optimizer) for replica in list(_replicas.values())
        ):
            barrier(name="optimizer.step() of an FSDP2 model")

    torch_training.call_after_fsdp_reduction(check_samplers)
    register_optimizer_step_pre_hook(commit_update)


def _get_buffers(model: Module) -> dict[str, Tensor]:
    """Buffers that are not persistent are caches, which may differ by rank."""
    return {
        f"{prefix}.{name}": buffer
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in get_non_persistent_buffer_names(module) and is_plain_tensor(buffer)
    }


def _compute_plain_checksum(tensors: list[Tensor]) -> int:
    return compute_checksum(filter(is_plain_tensor, tensors))


def _list_holder_ranks(weight: Any) -> tuple[int, ...]:
    """Returns the ranks that hold the same shard of the DTensor `weight` as this one."""
    mesh = weight.device_mesh
    index = tuple(
        slice(None) if placement.is_replicate() else coordinate
        for placement, coordinate in zip(weight.placements, mesh.get_coordinate(), strict=True)
    )
    return tuple(sorted(mesh.mesh[index].flatten().tolist()))


@torch.no_grad()
def _broadcast_shards(
    weights: list[Any], optimizers: list[Optimizer], root: int, group: Group
) -> None:
    broadcast([weight.to_local() for weight in weights], root, inplace=True, group=group)
    for optimizer in optimizers:
        for weight in weights:
            local_state = {
                name: (True, value.to_local()) if is_sharded(value) else (False, value)
                for name, value in optimizer.state.get(weight, {}).items()
            }
            state = broadcast_object(local_state, root, group=group)
            optimizer.state.pop(weight, None)
            for name, (is_shard, value) in state.items():
                optimizer.state[weight][name] = _shard_like(weight, value) if is_shard else value


def _shard_like(weight: Any, local_shard: Tensor) -> Tensor:
    sharded: Any = torch.empty_like(weight, dtype=local_shard.dtype)
    sharded.to_local().copy_(local_shard)
    return sharded  # type: ignore[no-any-return]
