"""Records each pass of a sampler over its shard, so that the ranks' passes can be compared.

A sampler may be iterated on one rank alone, so it makes no collective. The next averaging of
gradients, which all ranks reach, compares the data and the order. The end of the job compares what
is left, and the numbers of passes (`collectives/shard_usage.py`).
"""

import weakref
from collections.abc import Callable, Generator, Iterable, Sized
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbdist.collectives import allreduce, shard_usage, stop_points
from nbdist.collectives import world as world_module
from nbdist.collectives.group import Group, list_groups
from nbdist.collectives.partition_conflicts import Partition, describe_partition_conflict
from nbdist.collectives.replicas import count_updates
from nbdist.compat.torch_loader_passes import call_after_enclosing_pass
from nbdist.errors import MismatchError
from nbdist.system.partial_jobs import filter_job_ranks
from nbdist.system.scoped_state import suspend_mappings

from .backend.implicit_group import init_implicit_group, is_rank_process
from .data_fingerprint import clear_cached_fingerprints, compute_data_fingerprint


@dataclass(frozen=True)
class _Record:
    partition: Partition
    sampler: weakref.ref[Any]
    job_id: int


_pending_records: dict[int, _Record] = {}
"""By the id of a sampler, its last pass that has not been compared."""
_failed_job_count = 0


def record_pass[T](
    items: Iterable[T],
    sampler: object,
    data: Sized,
    order: str,
    group: Group | None = None,
) -> Generator[T]:
    """Yields `items`, which are a pass of `sampler` over its shard of `data`.

    The shards belong to `group`, or by default to the ranks that run the job.
    """
    if not is_rank_process():
        yield from items
        return
    world = world_module.get_world()
    if (group or world).size == world.size:
        init_implicit_group()
    ranks = group.ranks if group else filter_job_ranks(world.ranks)
    if len(ranks) == 1:
        yield from items
        return
    name = type(sampler).__name__
    _record_partition(sampler, name, data, order, filter_job_ranks(ranks))
    complete_pass = _start_pass(name, shard_usage.ShardedData(ranks, len(data)))
    # A loader reads indices ahead, so it may exhaust them for its first batch.
    is_in_loader = call_after_enclosing_pass(complete_pass)
    yield from items
    if not is_in_loader:
        complete_pass()


def describe_order(shuffle: bool, seed: object, epoch: object) -> str:
    return f"seed={seed} and epoch={epoch}" if shuffle else "shuffle=False"


def check_partitions(group: Group) -> None:
    """A collective that raises `MismatchError` if the ranks' new partitions conflict.

    Ranks in `join` are left out. Unless a pass has started, it costs an allreduce of one number.
    """
    if allreduce(np.array([has_pending_partitions()], np.int8), "max", group=group)[0]:
        compare_partitions(group)


def suspend_pending_partitions() -> AbstractContextManager[None]:
    """The block compares only its own passes, and leaves none to compare."""
    return suspend_mappings(_pending_records)


def has_pending_partitions() -> bool:
    return bool(_pending_records)


def compare_partitions(group: Group) -> None:
    """The rest of `check_partitions`, once all ranks know that one `has_pending_partitions`."""
    active, job_id = group.active_subgroup, group.host.state_table.job_id
    partitions = [
        record.partition
        for record in list(_pending_records.values())
        if record.job_id == job_id or record.sampler() is not None
    ]
    _pending_records.clear()
    gathered = active.exchange_objects(partitions, "the comparison of samplers")
    for partition in partitions:
        if set(partition.ranks) <= set(active.ranks):  # otherwise the end of the job compares it
            shard_usage.current_usage.partitions.pop(partition, None)
    if conflict := describe_partition_conflict(dict(zip(active.ranks, gathered, strict=True))):
        clear_cached_fingerprints()
        shard_usage.pop_shard_usage()  # or a job that catches this error would fail at its end
        raise MismatchError(conflict)


def _record_partition(
    sampler: object, name: str, data: Sized, order: str, ranks: tuple[int, ...]
) -> None:
    global _failed_job_count
    host = world_module.get_world().host
    if _failed_job_count != host.failed_job_count:  # the user may have corrected the data in place
        _failed_job_count = host.failed_job_count
        clear_cached_fingerprints()
    partition = Partition(name, ranks, len(data), compute_data_fingerprint(data), order)
    _pending_records[id(sampler)] = _Record(
        partition, weakref.ref(sampler), host.state_table.job_id
    )
    shard_usage.current_usage.partitions[partition] = None


def _start_pass(sampler_name: str, data: shard_usage.ShardedData) -> Callable[[], None]:
    """Counts a started pass, and returns the function that counts it as completed."""
    counts, initial_work = shard_usage.current_usage.pass_counts[data], _count_shared_work()
    counts.sampler_name = sampler_name
    counts.started_count += 1

    def complete_pass() -> None:
        counts.completed_count += 1
        counts.isolated_count += _count_shared_work() == initial_work

    return complete_pass


def _count_shared_work() -> tuple[int, int, int]:
    """Updates count too, since the calls that a script makes on Gloo or NCCL are not visible."""
    call_count = sum(t.call_count for group in list_groups() if (t := group.member_transport))
    return call_count, stop_points.policy.external_call_count, count_updates()
