"""Divides a loader's batches among the ranks, in rounds of one batch per rank.

A rank that has no sample in a round gets a padding batch, whose effects are discarded. So all
ranks take equally many steps, and collectives inside a step still match.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import batched, chain, compress, islice, zip_longest
from typing import Any, NamedTuple, Self

from lightning.fabric.utilities.data import sized_len
from torch.utils.data import BatchSampler, DistributedSampler, SequentialSampler

from nbdist.collectives import allgather_object, allreduce, rank, size
from nbdist.torch import ShardedSampler

_ROUNDS_PER_EXCHANGE = 1024  # bounded, since a sampler may be endless


class BatchShare(NamedTuple):
    """This rank's part of a round."""

    sample_count: int
    """0 for a padding batch."""
    loss_weight: float
    """The factor that turns the mean of the ranks' mean losses into the samples' mean."""
    batch_index: int
    """The batch's index among all ranks' batches."""
    indices: Any = None
    """The samples' indices in the data set, if it has any."""

    @classmethod
    def from_counts(cls, counts: Sequence[int], round_index: int, indices: Any) -> Self:
        """`counts` has each rank's sample count. Padding takes the round's first batch index."""
        own_rank, rank_count = rank(), len(counts)
        count = counts[own_rank]
        batch_index = round_index * rank_count + (own_rank if count else 0)
        return cls(count, count * rank_count / sum(counts), batch_index, indices)


def is_sharded_sampler(sampler: object) -> bool:
    """Whether a sampler or batch sampler already yields only this rank's shard."""
    return any(
        isinstance(candidate, ShardedSampler) or hasattr(candidate, "num_replicas")
        for candidate in (sampler, getattr(sampler, "sampler", None))
    )


class RoundSampler:
    """Yields this rank's index batch of each round, and appends its BatchShare to `shares`.

    Args:
        source: The loader's batch sampler, or its sampler if it does not batch.
        is_batched: Whether `source` is a batch sampler.
        is_training: Whether a round is one joined batch, whose samples are spread evenly.
            Otherwise batches stay whole, so that each step sees what it sees in one process.
    """

    def __init__(self, source: Any, is_batched: bool, is_training: bool) -> None:
        self.shares: deque[BatchShare] = deque()
        self._rank, self._rank_count = rank(), size()
        self._source = source
        self._is_batched = is_batched
        self._is_sharded = is_sharded_sampler(source)
        is_standard = type(source) is BatchSampler
        sampler_type = type(source.sampler) if is_standard else None
        self._is_sequential = sampler_type is SequentialSampler
        self._is_padded = sampler_type in (ShardedSampler, DistributedSampler)
        self._joins_batches = is_training and is_standard and not self._is_sharded
        self._drops_last_round = self._joins_batches and source.drop_last
        self._max_shard_length = (
            allreduce(len(source), "max")
            if self._is_sharded and sized_len(source) is not None
            else None
        )

    def __len__(self) -> int:
        if self._max_shard_length is not None:
            return int(self._max_shard_length)
        round_count, remainder = divmod(len(self._source), self._rank_count)
        return round_count + bool(remainder and not self._drops_last_round)

    def __iter__(self) -> Iterator[Any]:
        self.shares.clear()
        rounds = self._gather_rounds() if self._is_sharded else self._split_rounds()
        for round_index, (batches, counts) in enumerate(rounds):
            batch = batches[self._rank] if counts[self._rank] else next(compress(batches, counts))
            self.shares.append(BatchShare.from_counts(counts, round_index, batch))
            yield batch

    def _count_samples(self, batches: Sequence[Any]) -> list[int]:
        """None stands for a rank without a batch."""
        counts = [0 if b is None else len(b) if self._is_batched else 1 for b in batches]
        return counts + [0] * (self._rank_count - len(batches))

    def _exchange_batches(self, batches: Iterator[Any], limit: int) -> Iterator[list[list[Any]]]:
        while any(chunks := allgather_object(list(islice(batches, limit)))):
            yield chunks

    def _split_rounds(self) -> Iterator[tuple[Sequence[Any], list[int]]]:
        """Splits rank 0's order, since the ranks' samplers may draw different ones."""
        source = iter(self._source if self._rank == 0 or self._is_sequential else ())
        if not self._is_sequential:
            exchanges = self._exchange_batches(source, _ROUNDS_PER_EXCHANGE * self._rank_count)
            source = chain.from_iterable(chunks[0] for chunks in exchanges)
        batches: Sequence[Any]
        for batches in batched(source, self._rank_count, strict=False):
            if self._drops_last_round and len(batches) < self._rank_count:
                return
            if self._joins_batches:
                joined = list(chain.from_iterable(batches))
                batches = [joined[start :: self._rank_count] for start in range(self._rank_count)]
            yield batches, self._count_samples(batches)

    def _gather_rounds(self) -> Iterator[tuple[Sequence[Any], list[int]]]:
        """Keeps each rank's own batches, without the samples that its sampler repeats to pad."""
        seen_indices: set[int] = set()
        for chunks in self._exchange_batches(iter(self._source), _ROUNDS_PER_EXCHANGE):
            for round_batches in zip_longest(*chunks):
                batches = list(round_batches)
                if self._is_padded:
                    batches = [_take_unseen(batch or (), seen_indices) for batch in batches]
                # A round without any new sample is kept, since `__len__` has promised it.
                if not any(counts := self._count_samples(batches)):
                    batches, counts = list(round_batches), self._count_samples(round_batches)
                yield batches, counts


def _take_unseen(indices: Sequence[int], seen_indices: set[int]) -> list[int]:
    unseen = [index for index in indices if index not in seen_indices]
    seen_indices.update(unseen)
    return unseen
