"""Wraps the loaders of a trainer, so that each sample is seen once an epoch on one rank."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, count, islice
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.trainer.states import RunningStage
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from nbdist.collectives import allgather_object, rank, size
from nbdist.collectives.partition_conflicts import DataFingerprint
from nbdist.compat.torch_loader import collate_with_count, copy_loader
from nbdist.errors import MismatchError, NbdistError
from nbdist.torch.data_fingerprint import compute_data_fingerprint

from .digests import compute_digest
from .random_state import RandomState, create_shared_random_state
from .sharding import BatchShare, RoundSampler, is_sharded_sampler


class ShardedLoader(ABC):
    """Yields this rank's batches of `original`, whose public attributes it shows."""

    def __init__(self, original: Any, loader: Any) -> None:
        self.original = original
        self._recent_batches: deque[tuple[Any, BatchShare]] = deque(maxlen=2)
        """The last batches with their shares. Lightning fetches at most one batch ahead."""
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        """Lightning stops persistent workers through a private attribute of the iterated loader."""
        if name.startswith("__") or "_loader" not in vars(self):
            raise AttributeError(name)
        return getattr(self._loader if name.startswith("_") else self.original, name)

    def __iter__(self) -> Iterator[Any]:
        for batch, share in self._iterate_with_shares():
            self._recent_batches.append((batch, share))
            yield batch

    def pop_share(self, batch: Any) -> BatchShare | None:
        """Returns the share of `batch`, once, if this loader has just yielded it."""
        for index, (recent_batch, share) in enumerate(self._recent_batches):
            if recent_batch is batch:
                del self._recent_batches[index]
                return share
        return None

    @abstractmethod
    def _iterate_with_shares(self) -> Iterator[tuple[Any, BatchShare]]: ...


class IndexedLoader(ShardedLoader):
    """Shards the indices of a map-style data set, so a rank loads only its own samples."""

    def __init__(self, original: Any, stage: RunningStage) -> None:
        name = "sampler" if original.batch_sampler is None else "batch_sampler"
        source = getattr(original, name)
        if stage == RunningStage.PREDICTING and type(source) is BatchSampler:
            source = BatchSampler(source.sampler, source.batch_size, drop_last=False)
        if not is_sharded_sampler(source):
            _require_equal_data(original.dataset)
        self._rounds = RoundSampler(source, name != "sampler", stage == RunningStage.TRAINING)
        super().__init__(original, copy_loader(original, **{name: self._rounds}))

    def __len__(self) -> int:
        return len(self._rounds)

    @property
    def worker_init_fn(self) -> Any:
        """Lightning sets it after `seed_everything(workers=True)`, to seed workers by rank."""
        return self._loader.worker_init_fn

    @worker_init_fn.setter
    def worker_init_fn(self, function: Any) -> None:
        self._loader.worker_init_fn = function

    def _iterate_with_shares(self) -> Iterator[tuple[Any, BatchShare]]:
        for batch in self._loader:
            yield batch, self._rounds.shares.popleft()


class StreamLoader(ShardedLoader):
    """Shards an iterable without indices, unless it shards itself.

    The first batch tells which: all ranks read it with equal random states, and compare it. If it
    is equal, every rank reads the whole stream in those states, and keeps its own batches.
    """

    def __init__(self, original: Any, trusts_sharding: bool) -> None:
        super().__init__(original, self._copy_loader(original))
        self._random_state = create_shared_random_state()
        initial_state = RandomState(**vars(self._random_state))
        with self._random_state.activate_generators():
            batches = self._iterate_with_counts(self._loader)
            head = list(islice(batches, 1))
        self._first_pass: Iterator[Any] | None = chain(head, batches)  # the stream may be one-shot
        digest = compute_digest(head)
        self._is_replicated = len(set(allgather_object(digest))) == 1
        if not self._is_replicated and not trusts_sharding:
            with initial_state.activate_generators():
                head = list(islice(self._iterate_with_counts(self._copy_loader(original)), 1))
            if not all(allgather_object(compute_digest(head) == digest)):
                raise MismatchError(
                    "cannot tell whether the IterableDataset or iterable shards itself: its first "
                    "batch differs between ranks, but also between passes. Seed its shuffling "
                    "equally on all ranks, or shard it by nbdist.rank() and pass "
                    "Trainer(use_distributed_sampler=False)."
                )
        lengths = allgather_object(sized_len(original))
        self._length = None if None in lengths else max(lengths)

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError(f"{type(self.original).__name__} has no length")
        return int(-(-self._length // size()) if self._is_replicated else self._length)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_first_pass": None}

    @staticmethod
    def _copy_loader(loader: Any) -> Any:
        if not _is_batching_loader(loader):
            return loader
        return copy_loader(loader, collate_fn=partial(collate_with_count, loader.collate_fn))

    @staticmethod
    def _iterate_with_counts(loader: Any) -> Iterator[tuple[int, Any]]:
        yield from loader if _is_batching_loader(loader) else ((1, batch) for batch in loader)

    def _iterate_with_shares(self) -> Iterator[tuple[Any, BatchShare]]:
        batches = self._first_pass or self._iterate_with_counts(self._loader)
        self._first_pass = None
        if self._is_replicated:
            return self._split_rounds(batches)
        return self._pad_rounds(batches)

    def _split_rounds(self, batches: Iterator[Any]) -> Iterator[tuple[Any, BatchShare]]:
        for round_index in count():
            with self._random_state.activate_generators():
                items = list(islice(batches, size()))
            if not items:
                return
            counts = [item[0] for item in items] + [0] * (size() - len(items))
            batch = items[rank() if counts[rank()] else 0][1]
            yield batch, BatchShare.from_counts(counts, round_index, None)

    def _pad_rounds(self, batches: Iterator[Any]) -> Iterator[tuple[Any, BatchShare]]:
        """A rank whose shard has ended pads with its last batch."""
        batch = None
        for round_index in count():
            sample_count, batch = next(batches, (0, batch))
            if not any(counts := allgather_object(sample_count)):
                return
            if round_index == 0 and not all(counts):
                batch = next(other for other in allgather_object(batch) if other is not None)
            yield batch, BatchShare.from_counts(counts, round_index, None)


def shard_loader(loader: Iterable[Any], stage: RunningStage, is_automatic: bool) -> Iterable[Any]:
    """Returns what this rank iterates. This is a collective.

    `is_automatic` is the Trainer's `use_distributed_sampler`. Without it a training loader stays as
    it is, and another is sharded only if it turns out to be equal on all ranks.
    """
    if isinstance(loader, ShardedLoader):  # Lightning stores it in the user's CombinedLoader
        loader = loader.original
    if _has_indices(loader) and (is_automatic or _has_sharded_sampler(loader)):
        return IndexedLoader(loader, stage)
    if is_automatic or stage != RunningStage.TRAINING:
        return StreamLoader(loader, trusts_sharding=not is_automatic)
    return loader


def needs_distributed_sampler(loader: Any, stage: RunningStage, is_automatic: bool) -> bool:
    """Checks a loader that `shard_loader` cannot wrap, and that only Lightning can shard.

    This is a collective. It raises if samples would be repeated, or predictions be incomplete.
    """
    subject = "a training loader with state_dict(), or the loader of a step with dataloader_iter,"
    if stage == RunningStage.PREDICTING:
        raise NbdistError(
            "a predict_step with dataloader_iter would return only one rank's predictions. Let it "
            "take batch instead."
        )
    if not _has_indices(loader):
        if is_automatic:
            raise NbdistError(
                f"{subject} cannot be divided among the ranks unless its data set has indices. "
                "Shard it by nbdist.rank(), and pass Trainer(use_distributed_sampler=False)."
            )
        return False
    is_sharded, is_training = _has_sharded_sampler(loader), stage == RunningStage.TRAINING
    if is_training if is_sharded else not is_automatic:
        return False
    length = len(loader.dataset if is_sharded else loader.sampler)
    drops_padding = is_training and loader.drop_last and -(-length // size()) % loader.batch_size
    if length % size() and not drops_padding:
        raise NbdistError(
            f"{subject} has {length} samples, of which {size()} ranks would repeat some as "
            f"padding. Make the length a multiple of {size()}, for example with Subset, or use a "
            "plain DataLoader and a step that takes batch."
        )
    if not is_sharded:
        _require_equal_data(loader.dataset)
    return not is_sharded


def _has_indices(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def _has_sharded_sampler(loader: Any) -> bool:
    return is_sharded_sampler(loader.sampler) or is_sharded_sampler(loader.batch_sampler)


def _is_batching_loader(loader: Any) -> bool:
    """Whether `loader` yields exactly what its `collate_fn` makes of a list of samples."""
    return type(loader).__iter__ is DataLoader.__iter__ and loader.batch_sampler is not None


def _require_equal_data(dataset: Any) -> None:
    fingerprints: list[DataFingerprint] = allgather_object(compute_data_fingerprint(dataset))
    if not all(map(fingerprints[0].matches_fingerprint, fingerprints[1:])):
        raise MismatchError(
            "a DataLoader's data set differs between ranks, so sharding it would skip samples or "
            "train on held-out ones. Make the same split on all ranks: in setup(), or with "
            "random_split(..., generator=torch.Generator().manual_seed(0)). If each rank has its "
            "own data on purpose, pass Trainer(use_distributed_sampler=False)."
        )
