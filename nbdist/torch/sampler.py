"""Partitions a data set's indices among the ranks."""

from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset, Sampler

from nbdist.collectives import rank, seeding, size
from nbdist.collectives.group import Group, create_subgroup
from nbdist.collectives.world import get_world
from nbdist.compat.torch_loader_positions import surround_loader_iter
from nbdist.serialization.references import find_instances
from nbdist.system.partial_jobs import filter_job_ranks
from nbdist.system.scoped_state import preserve_mappings

from . import sampler_positions
from .backend.implicit_group import init_implicit_group
from .partitions import describe_order, record_pass
from .predictions import gather_in_data_order
from .sampler_positions import Order, Position

_MAX_WRAPPER_DEPTH = 3

_last_shared_seeds: WeakKeyDictionary[ShardedSampler, seeding.SharedSeed] = WeakKeyDictionary()
"""For each sampler without a seed of its own, the call of `nbdist.seed` that its last pass used."""
_completed_orders: WeakKeyDictionary[ShardedSampler, tuple[Order, int]] = WeakKeyDictionary()
"""For each sampler, the order and the number of shards of its latest complete pass."""


class ShardedSampler(Sampler[int]):
    """Yields this rank's shard of the indices of `data`. It makes no collective call.

    If the data or the seed differs by rank, the next averaging of gradients raises `MismatchError`.
    Without one, the cell or script fails at its end, as it does if only some ranks ran a pass.

    Args:
        data: The data set, which must be equal on all ranks. For `range(len(data))`, only the
            lengths are compared.
        shuffle: Whether to assign indices to shards at random, and reorder them in each pass.
        even: Whether to repeat a few samples so that all ranks take equally many steps. Otherwise
            each sample occurs exactly once, as evaluation requires. It defaults to `shuffle`.
        seed: The seed for shuffling, which must be equal on all ranks. By default it is the
            last argument of `nbdist.seed`, or 0.
        group: The ranks among which `data` is partitioned. By default, all that run the cell.

    Example:
        >>> loader = DataLoader(data, batch_size=32, sampler=ShardedSampler(data, shuffle=True))
    """

    def __init__(
        self,
        data: Sized,
        *,
        shuffle: bool = False,
        even: bool | None = None,
        seed: int | None = None,
        group: Group | None = None,
    ) -> None:
        if group and group.rank < 0:
            raise ValueError(f"this rank is not in group={group}, so it has no shard")
        # Users' pickles fix the attributes' names.
        self._data = data
        self._shuffle = shuffle
        self._even = shuffle if even is None else even
        self._seed = seed
        self._group = group
        self._epoch = self._passes = 0
        if group is None:
            init_implicit_group()

    def set_epoch(self, epoch: int) -> None:
        """Repartitions shuffled data. Without this call, each pass reorders the same shard.

        Shards never change implicitly, since one rank may have made more passes than another.

        Args:
            epoch: Selects the partition. It must be equal on all ranks.

        Example:
            >>> for epoch in range(10):
            ...     sampler.set_epoch(epoch)
            ...     train_one_epoch(loader)
        """
        self._epoch, self._passes = epoch, 0
        sampler_positions.record_set_epoch(self)

    def gather_predictions(self, predictions: Any) -> Any:
        """Joins the ranks' results of the latest complete pass. It is a collective.

        Args:
            predictions: A tensor, array, list or DataFrame, with a row for each sample that this
                rank got, in that order.

        Returns:
            On every rank, a row for each sample, in the order of `data` and without padding.

        Example:
            >>> outputs = torch.cat([model(x) for x, _ in loader])
            >>> accuracy = (sampler.gather_predictions(outputs).argmax(1) == labels).float().mean()
        """
        group = self._group or get_world()
        if not self._group and (ranks := filter_job_ranks(group.ranks)) != group.ranks:
            group = create_subgroup(group.host, ranks)
        order, shard_count = _completed_orders.get(self, (None, 0))
        indices = self._list_indices(order) if order and shard_count == group.size else None
        return gather_in_data_order(predictions, indices, len(self._data), group)

    @property
    def _rank(self) -> int:
        """Not cached, since a push or a restart may move the sampler to another process."""
        return self._group.rank if self._group else len(filter_job_ranks(range(rank())))

    @property
    def _shard_count(self) -> int:
        return self._group.size if self._group else len(filter_job_ranks(range(size())))

    def __len__(self) -> int:
        count = self._shard_count
        return len(range(self._rank, self._get_padded_length(len(self._data), count), count))

    def __iter__(self) -> Iterator[int]:
        if not (order := sampler_positions.pop_resumed_order(self)):
            order = Order(self._resolve_seed(), self._epoch, self._passes)
            self._passes += 1
        sampler_pass = sampler_positions.record_sampler_pass(self, order, self._list_indices(order))
        description = describe_order(self._shuffle, order.seed, order.epoch)
        yield from record_pass(sampler_pass.indices, self, self._data, description, self._group)
        _completed_orders[self] = order, self._shard_count

    def _list_indices(self, order: Order) -> list[int]:
        indices = np.arange(len(self._data))
        if self._shuffle:
            np.random.default_rng([order.seed, order.epoch]).shuffle(indices)
        for counts in order.consumed_counts:  # interleaves what those ranks have left
            remainders = [
                self._select_shard(indices, order, index, len(counts))[count:]
                for index, count in enumerate(counts)
            ]
            offsets = np.concatenate([np.arange(len(remainder)) for remainder in remainders])
            indices = np.concatenate(remainders)[offsets.argsort(kind="stable")]
        shard = self._select_shard(indices, order, self._rank, self._shard_count)
        return shard[order.start :].tolist()  # type: ignore[no-any-return]

    def _select_shard(
        self, indices: NDArray[Any], order: Order, index: int, count: int
    ) -> NDArray[Any]:
        shard = np.resize(indices, self._get_padded_length(len(indices), count))[index::count]
        if self._shuffle and order.pass_index:
            np.random.default_rng([order.seed, order.epoch, order.pass_index, index]).shuffle(shard)
        return shard

    def _resolve_seed(self) -> int:
        """Each call of `nbdist.seed` restarts the sequence of orders, as for a random generator."""
        if self._seed is not None:
            return self._seed
        shared_seed = seeding.shared_seed
        if _last_shared_seeds.setdefault(self, shared_seed) is not shared_seed:
            _last_shared_seeds[self], self._passes = shared_seed, 0
        return shared_seed.value

    def _get_padded_length(self, length: int, shard_count: int) -> int:
        return length + (-length % shard_count if self._even else 0)

    def _get_idle_position(self) -> Position:
        key = len(self._data), self._shuffle, self._even, self._seed, self._group is None
        ranks = self._group.ranks if self._group else filter_job_ranks(range(size()))
        self._resolve_seed()
        return Position(key, ranks, self._epoch, self._passes)

    def _set_counters(self, epoch: int, pass_count: int, seed: seeding.SharedSeed) -> None:
        self._epoch, self._passes, _last_shared_seeds[self] = epoch, pass_count, seed


def preserve_sampler_states() -> AbstractContextManager[None]:
    """Restores the epoch, the pass count and the seed of each existing sampler after the block."""
    states = map(vars, find_instances(ShardedSampler))
    return preserve_mappings(_last_shared_seeds, _completed_orders, *states)


def reduce_seeded_sampler(value: object) -> Any:
    """A reducer for a pickle that also restores `seeding.shared_seed`, whose identity matters."""
    if not (isinstance(value, ShardedSampler) and value in _last_shared_seeds):
        return NotImplemented
    return _create_seeded_sampler, (type(value), _last_shared_seeds[value]), value.__getstate__()


def _create_seeded_sampler(cls: type[ShardedSampler], seed: seeding.SharedSeed) -> ShardedSampler:
    sampler = cls.__new__(cls)
    _last_shared_seeds[sampler] = seed
    return sampler


def drop_samplers(objects: dict[str, Any]) -> dict[str, Any]:
    """Omits samplers and their loaders, whose positions a checkpoint includes anyway."""
    return {
        name: value
        for name, value in objects.items()
        if not (type(value) in (ShardedSampler, DataLoader) and _find_sampler(value) is not None)
    }


def _find_sampler(value: object, depth: int = _MAX_WRAPPER_DEPTH) -> ShardedSampler | None:
    """Searches the attributes of a loader, and of batch samplers and other wrappers."""
    if isinstance(value, ShardedSampler):
        return value
    if depth and isinstance(value, Iterable) and not isinstance(value, Dataset):
        for attribute in getattr(value, "__dict__", {}).values():
            if (sampler := _find_sampler(attribute, depth - 1)) is not None:
                return sampler
    return None


def _start_loader_pass(loader: DataLoader[Any], create_iterator: Callable[[], Any]) -> Any:
    if (sampler := _find_sampler(loader)) is None:
        return create_iterator()
    return sampler_positions.start_loader_pass(sampler, loader, create_iterator)


surround_loader_iter(_start_loader_pass)
