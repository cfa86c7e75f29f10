"""Compares what the ranks' samplers partition. The supervisor does so too, without torch."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import combinations

_RELATIVE_TOLERANCE = 1e-4  # preprocessing may round differently on another host
_DATA_REMEDY = (
    "Each rank has its own random numbers, so build and split the data with the same generator on "
    "all ranks, as in random_split(data, lengths, generator=torch.Generator().manual_seed(0)), or "
    "build it in an ordinary cell and push it. If each rank already has its own shard, use a plain "
    "DataLoader. To compare only the lengths, give the sampler range(len(data))."
)
_ORDER_REMEDY = (
    "Pass the same values on all ranks to seed=, nbdist.seed() and set_epoch(), without adding the "
    "rank: each rank takes its shard from one shared order."
)


@dataclass(frozen=True)
class DataFingerprint:
    """Exact values are hashed. Each floating-point array is a weighted sum, with its norm."""

    digest: bytes
    projections: tuple[tuple[float, float], ...]

    def matches_fingerprint(self, other: DataFingerprint) -> bool:
        return self.digest == other.digest and all(
            abs(total - other_total) <= _RELATIVE_TOLERANCE * max(norm, other_norm)
            for (total, norm), (other_total, other_norm) in zip(
                self.projections, other.projections, strict=True
            )
        )


@dataclass(frozen=True)
class Partition:
    """What one pass of a sampler divides among `ranks`. `order` describes how it shuffles."""

    sampler_name: str
    ranks: tuple[int, ...]
    length: int
    data: DataFingerprint
    order: str

    def matches_partition(self, other: Partition) -> bool:
        return self.order == other.order and self.data.matches_fingerprint(other.data)


def describe_partition_conflict(by_rank: Mapping[int, Collection[Partition]]) -> str:
    """Returns the cause and the remedy if two ranks' partitions conflict, and otherwise ""."""
    if len(set(map(frozenset, by_rank.values()))) == 1:
        return ""
    for ranks in combinations(sorted(by_rank), 2):
        first, second = ([p for p in by_rank[r] if set(ranks) <= set(p.ranks)] for r in ranks)
        # A rank may have started further passes, for example to look at a batch.
        if (left := _find_unmatched(first, second)) and (right := _find_unmatched(second, first)):
            return _describe_conflict(ranks, left, right)
    return ""


def _find_unmatched(partitions: list[Partition], others: list[Partition]) -> Partition | None:
    distinct = set(others)  # there may be one for each of thousands of epochs
    unequal = (p for p in reversed(partitions) if p not in distinct)
    return next((p for p in unequal if not any(map(p.matches_partition, distinct))), None)


def _describe_conflict(ranks: tuple[int, int], left: Partition, right: Partition) -> str:
    def contrast_values(first: object, second: object) -> str:
        return f"{first} on rank {ranks[0]}, but {second} on rank {ranks[1]}"

    if left.length != right.length:
        problem = contrast_values(f"{left.length} samples", right.length)
    elif not left.data.matches_fingerprint(right.data):
        problem = f"different data on ranks {ranks[0]} and {ranks[1]}"
    else:
        return (
            f"a {left.sampler_name} has {contrast_values(left.order, right.order)}, so some "
            f"samples are skipped and others repeated. {_ORDER_REMEDY}"
        )
    return (
        f"a {left.sampler_name} has {problem}, so some samples are skipped, and one rank may train "
        f"on those that another holds out. {_DATA_REMEDY}"
    )
