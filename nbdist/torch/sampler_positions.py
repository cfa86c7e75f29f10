"""Tracks each `ShardedSampler`'s position, for checkpoints to save and restore.

A loaded position is pending until a sampler with the same arguments starts a pass, since that
sampler may be created after the load.
"""

import itertools
import operator
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from nbdist.collectives import seeding, world
from nbdist.compat.torch_loader_passes import call_after_pass
from nbdist.compat.torch_loader_positions import get_batch_count, skip_batches
from nbdist.system.scoped_state import replace_attributes, suspend_mappings


class Order(NamedTuple):
    """What determines the indices of one pass."""

    seed: int
    epoch: int
    pass_index: int
    consumed_counts: tuple[tuple[int, ...], ...] = ()
    """For each set of ranks that ran an earlier part of the pass, the indices that each took."""
    start: int = 0
    """The offset into this rank's shard."""


class LoaderState(NamedTuple):
    batch_size: int | None
    batch_count: int
    seed_state: Tensor
    """The random state from which the iterator drew its workers' seed."""
    generator_state: Tensor | None


class Position(NamedTuple):
    """A sampler's state in a checkpoint."""

    key: Hashable
    ranks: tuple[int, ...]
    epoch: int
    pass_count: int
    order: Order | None = None
    """Of the pass in progress, if any."""
    consumed_count: int = 0
    loader: LoaderState | None = None
    consumed_counts: tuple[int, ...] = ()
    """The `consumed_count` of each of `ranks`, which a load fills in."""


class TrackedSampler(Protocol):
    def _get_idle_position(self) -> Position: ...

    def _set_counters(self, epoch: int, pass_count: int, seed: seeding.SharedSeed) -> None: ...


@dataclass
class Pass:
    order: Order
    index_count: int
    indices: Iterator[int]


@dataclass
class _LoaderPass:
    get_iterator: Callable[[], Any]
    seed_state: Tensor
    sampler_pass: Pass | None = None
    is_open: bool = True


@dataclass
class _Cursor:
    """What a sampler has done since the last load."""

    is_epoch_set: bool = False
    last_use: tuple[int, int] | None = None
    """The job id and a sequence number."""
    resumed_order: Order | None = None
    get_direct_pass: Callable[[], Pass | None] = lambda: None
    """A weak reference to the pass in progress outside a loader."""
    starting_pass: _LoaderPass | None = None
    """A loader's pass that has yet to read an index."""
    loader_passes: weakref.WeakKeyDictionary[Any, _LoaderPass] = field(
        default_factory=weakref.WeakKeyDictionary
    )


_cursors = weakref.WeakKeyDictionary[TrackedSampler, _Cursor]()
_sequence_numbers = itertools.count()
_pending_positions: list[Position] = []
_load_job_id, _loaded_seed = 0, seeding.shared_seed


def record_set_epoch(sampler: TrackedSampler) -> None:
    """It ends a pass that was left early, whose iterator persistent workers keep alive."""
    cursor = _get_cursor(sampler)
    cursor.is_epoch_set = True
    for loader_pass in cursor.loader_passes.values():
        if loader_pass.sampler_pass:
            loader_pass.is_open = False


def pop_resumed_order(sampler: TrackedSampler) -> Order | None:
    """Precedes each pass. Returns the order of the pass that it resumes, if any."""
    cursor = _get_cursor(sampler)
    _claim_position(sampler, None)
    order, cursor.resumed_order = cursor.resumed_order, None
    return order


def record_sampler_pass(sampler: TrackedSampler, order: Order, indices: list[int]) -> Pass:
    """The caller holds the result for as long as it yields its `indices`."""
    cursor, sampler_pass = _get_cursor(sampler), Pass(order, len(indices), iter(indices))
    if cursor.starting_pass:
        cursor.starting_pass.sampler_pass, cursor.starting_pass = sampler_pass, None
    else:
        cursor.get_direct_pass = weakref.ref(sampler_pass)
    return sampler_pass


def start_loader_pass(
    sampler: TrackedSampler, loader: Any, create_iterator: Callable[[], Any]
) -> Any:
    """Returns `create_iterator()`, at the loaded position if one is pending."""
    cursor, generator = _get_cursor(sampler), loader.generator
    if saved := _claim_position(sampler, loader):
        # An uninterrupted run draws no seed here, and its workers keep an earlier one.
        loader.generator = torch.Generator().set_state(saved.seed_state)
    seed_state = (loader.generator or torch.default_generator).get_state()
    loader_pass = cursor.starting_pass = _LoaderPass(lambda: None, seed_state)
    try:
        iterator = create_iterator()
    finally:
        loader.generator = generator
    previous = cursor.loader_passes.pop(loader, None)
    if previous and previous.get_iterator() is iterator:  # persistent workers keep their seed
        loader_pass.seed_state = previous.seed_state
    loader_pass.get_iterator, cursor.loader_passes[loader] = weakref.ref(iterator), loader_pass
    call_after_pass(iterator, __name__, lambda: setattr(loader_pass, "is_open", False))
    skip_batches(iterator, saved.batch_count if saved else 0)
    return iterator


def capture_positions() -> list[Position]:
    """Returns them in the order in which samplers with equal arguments will next be used."""
    used = [(c.last_use, _capture_position(s, c)) for s, c in list(_cursors.items()) if c.last_use]
    used.sort(key=operator.itemgetter(0))
    # A sampler of an earlier cell may be kept alive by a traceback or a cycle.
    last_job_ids = {position.key: job_id for (job_id, _), position in used}
    positions = [p for (job_id, _), p in used if job_id == last_job_ids[p.key]]
    return sorted(_pending_positions + positions, key=lambda position: position.order is None)


def restore_positions(positions_by_rank: Sequence[list[Position]], rank: int, seed: int) -> None:
    """Makes the positions of `rank` pending, and `seed` the argument of `nbdist.seed`."""
    global _load_job_id, _loaded_seed
    tables = list(map(_index_positions, positions_by_rank))
    _cursors.clear()
    _pending_positions[:] = [
        position._replace(
            consumed_counts=tuple(
                tables[r].get(key, position).consumed_count for r in position.ranks
            )
        )
        for key, position in tables[rank].items()
    ]
    _load_job_id = _get_job_id()
    _loaded_seed = seeding.shared_seed = seeding.SharedSeed(seed)


@contextmanager
def suspend_positions() -> Iterator[None]:
    """The block's checkpoints neither save nor load the positions of other jobs."""
    pending = {"_pending_positions": [], "_load_job_id": 0, "_loaded_seed": seeding.shared_seed}
    with suspend_mappings(_cursors), replace_attributes(sys.modules[__name__], **pending):
        yield


def discard_pending_positions() -> None:
    _pending_positions.clear()


def _index_positions(positions: list[Position]) -> dict[tuple[Hashable, int], Position]:
    keys = [position.key for position in positions]
    return {(p.key, keys[:index].count(p.key)): p for index, p in enumerate(positions)}


def _get_cursor(sampler: TrackedSampler) -> _Cursor:
    return _cursors.get(sampler) or _cursors.setdefault(sampler, _Cursor())


def _get_job_id() -> int:
    return world.current_world.host.state_table.job_id if world.current_world else 0


def _claim_position(sampler: TrackedSampler, loader: Any) -> LoaderState | None:
    """Applies the sampler's pending position, if any. Returns what `loader` must repeat."""
    cursor, job_id = _get_cursor(sampler), _get_job_id()
    is_first_use, cursor.last_use = not cursor.last_use, (job_id, next(_sequence_numbers))
    if job_id != _load_job_id and seeding.shared_seed is not _loaded_seed:
        discard_pending_positions()  # a later cell has called `nbdist.seed`
    if not (is_first_use and _pending_positions):
        return None
    current = sampler._get_idle_position()
    indices = [index for index, p in enumerate(_pending_positions) if p.key == current.key]
    if not indices:
        return None
    position = _pending_positions.pop(indices[0])
    order, saved = position.order, position.loader if loader is not None else None
    if order and cursor.is_epoch_set and current.epoch != order.epoch:
        order = None
    if order or not cursor.is_epoch_set:
        seed = seeding.shared_seed if order else _loaded_seed
        sampler._set_counters(position.epoch, position.pass_count, seed)
    if saved and loader.generator and saved.generator_state is not None:
        loader.generator.set_state(saved.generator_state)
    if order and position.ranks != current.ranks:
        counts = (*order.consumed_counts, position.consumed_counts)
        cursor.resumed_order = order._replace(consumed_counts=counts, start=0)
    elif order and saved and saved.batch_size == _get_batch_size(loader):
        cursor.resumed_order = order
        return saved
    elif order:
        cursor.resumed_order = order._replace(start=position.consumed_count)
    return saved._replace(batch_count=0) if saved and loader.persistent_workers else None


def _capture_position(sampler: TrackedSampler, cursor: _Cursor) -> Position:
    position = sampler._get_idle_position()
    for loader, loader_pass in reversed(list(cursor.loader_passes.items())):
        iterator, batch_size = loader_pass.get_iterator(), _get_batch_size(loader)
        generator_state = loader.generator.get_state() if loader.generator else None
        state = LoaderState(batch_size, 0, loader_pass.seed_state, generator_state)
        position = position._replace(loader=position.loader or state)
        sampler_pass = loader_pass.sampler_pass
        if iterator is not None and loader_pass.is_open and sampler_pass:
            batch_count = get_batch_count(iterator)
            count = _count_read_indices(sampler_pass)
            count = min(count, batch_count * batch_size) if batch_size else count
            return position._replace(
                order=sampler_pass.order,
                consumed_count=sampler_pass.order.start + count,
                loader=state._replace(batch_count=batch_count),
            )
    if sampler_pass := cursor.get_direct_pass():
        consumed_count = sampler_pass.order.start + _count_read_indices(sampler_pass)
        return position._replace(order=sampler_pass.order, consumed_count=consumed_count)
    return position


def _count_read_indices(sampler_pass: Pass) -> int:
    return sampler_pass.index_count - operator.length_hint(sampler_pass.indices)


def _get_batch_size(loader: Any) -> int | None:
    """None if a custom batch sampler does not tell it."""
    batch_sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return getattr(batch_sampler, "batch_size", 1 if loader.batch_sampler is None else None)
