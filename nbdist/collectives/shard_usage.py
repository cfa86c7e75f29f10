"""What a rank's samplers have done in one job, which is compared between ranks at the job's end.

A cell's result carries the record to the supervisor, and a script's ranks exchange theirs at exit.
So the comparison needs no collective within the user's code.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from nbdist.system.rank_format import format_ranks

from .partition_conflicts import Partition, describe_partition_conflict


class ShardedData(NamedTuple):
    """`length` samples, of which each of `ranks` has a shard."""

    ranks: tuple[int, ...]
    length: int


@dataclass
class PassCounts:
    """One rank's passes over its shard."""

    sampler_name: str = ""
    started_count: int = 0
    completed_count: int = 0
    isolated_count: int = 0
    """The completed passes during which the rank made no collective and updated no replica."""

    def exceeds_counts(self, other: PassCounts) -> bool:
        """Whether a completed pass has no counterpart in `other`, not even one that ended early.

        Ranks that train together may make different numbers of passes, if their shards are uneven.
        """
        if self.completed_count <= other.started_count:
            return False
        other_shared_count = other.completed_count - other.isolated_count
        return (
            not other.started_count
            or self.isolated_count > other.started_count - other_shared_count
        )


@dataclass
class ShardUsage:
    """One rank's record of one job."""

    pass_counts: defaultdict[ShardedData, PassCounts] = field(
        default_factory=lambda: defaultdict(PassCounts)
    )
    partitions: dict[Partition, None] = field(default_factory=dict)
    """An ordered set of those that no averaging of gradients has compared."""


current_usage = ShardUsage()


def pop_shard_usage() -> ShardUsage | None:
    """Returns the record since the previous call, or None if no pass has started."""
    global current_usage
    if not current_usage.pass_counts:
        return None
    usage, current_usage = current_usage, ShardUsage()
    return usage


def describe_shard_misuse(reported: Mapping[int, ShardUsage | None]) -> str:
    """Completes "the cell ..." or "the script ...", or returns "" if all shards were used alike.

    `reported` has an entry for each rank of a job that has succeeded.
    """
    if not any(reported.values()):
        return ""
    usages = {rank: reported[rank] or ShardUsage() for rank in sorted(reported)}
    if conflict := describe_partition_conflict({r: u.partitions for r, u in usages.items()}):
        return f"has samplers that differ by rank: {conflict}"
    for rank, usage in usages.items():
        for data, counts in usage.pass_counts.items():
            if absent_ranks := [
                peer
                for peer in data.ranks[: data.length]  # the others have no sample of their own
                if peer != rank
                and counts.exceeds_counts(
                    usages.get(peer, ShardUsage()).pass_counts.get(data, PassCounts())
                )
            ]:
                return (
                    f"has covered only part of {data.length} samples: rank {rank} completed a pass "
                    f"over its shard of a {counts.sampler_name}, which {format_ranks(absent_ranks)}"
                    f" did not start. {_select_remedy(usages.keys() >= set(absent_ranks))}"
                )
    return ""


def _select_remedy(includes_absent_ranks: bool) -> str:
    if includes_absent_ranks:
        return (
            "Run the loop on all ranks and sum the results with nbdist.allreduce, or give the one "
            "rank a plain DataLoader, without the sampler."
        )
    return (
        "Run the cell without --ranks, or use a plain DataLoader, or a ShardedSampler without "
        "group=, which divides all samples among the ranks that run the cell."
    )
