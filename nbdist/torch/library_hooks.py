"""What happens on a rank when another library shards data or averages gradients.

`nbdist.bootstrap` installs the hooks, so that they are the same on all ranks.
"""

from collections.abc import Iterator, Sized
from typing import Any

from torch.utils.data import DistributedSampler, IterableDataset

from nbdist.collectives import world as world_module

from .backend.implicit_group import init_implicit_group, is_rank_process
from .backend.integrations import prepare_accelerate as prepare_accelerate
from .backend.integrations import prepare_ignite as prepare_ignite
from .backend.process_group import ProcessGroup
from .partitions import check_partitions, describe_order, record_pass
from .sampler import ShardedSampler


def reject_sharded_sampler(sampler: object) -> None:
    """Raises if `sampler`, whose indices a library is about to shard, yields a shard already."""
    if isinstance(sampler, ShardedSampler | DistributedSampler):
        raise ValueError(
            f"the loader has a {type(sampler).__name__} and would be sharded a second time, which "
            "skips samples. Remove sampler=, or do not pass the loader to Accelerator.prepare or "
            "idist.auto_dataloader."
        )


def prepare_sampler(data: object, needs_process_group: bool) -> None:
    reject_sharded_sampler(data)
    if needs_process_group:
        init_implicit_group()


def record_sampler(sampler: DistributedSampler[Any], indices: Iterator[int]) -> Iterator[int]:
    """Only a sampler that partitions among the world; the ranks of any other are unknown."""
    if not is_rank_process() or sampler.num_replicas != world_module.size():
        return indices
    order = describe_order(sampler.shuffle, sampler.seed, sampler.epoch)
    data: Any = sampler.dataset
    return record_pass(indices, sampler, data, order, world_module.get_world())


def record_accelerate_loader(loader: Any, batches: Iterator[Any]) -> Iterator[Any]:
    """Accelerate synchronizes the order itself."""
    data, world = loader.dataset, world_module.current_world
    shard_count = getattr(loader.batch_sampler, "num_processes", 0)
    if world and world.host.parent and shard_count > world.size:
        raise ValueError(
            f"Accelerate has sharded this loader for {shard_count} ranks, but this trial or task "
            f"has {world.size}, which skips samples. Call Accelerator.prepare within it."
        )
    if not (is_rank_process() and isinstance(data, Sized)) or isinstance(data, IterableDataset):
        return batches
    return record_pass(batches, loader, data, "Accelerate's order", world_module.get_world())


def check_ddp_partitions(model: Any) -> None:
    """A collective of the model's ranks. Of another backend's groups, only the world is known."""
    process_group, world = model.process_group, world_module.current_world
    if isinstance(process_group, ProcessGroup):
        check_partitions(process_group.group)
    elif world and process_group.size() == world.size:
        check_partitions(world)
