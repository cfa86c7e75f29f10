"""Decides, from the statuses in jobs' results, which replicas a job must synchronize first."""

from collections.abc import Mapping, Sequence

from nbdist.collectives.replicas import (
    ReplicaKey,
    ReplicaStatus,
    Statuses,
    have_different_weights,
    have_diverged,
    select_source_rank,
)
from nbdist.system.rank_format import format_ranks

from .job import Job


class ReplicaTracker:
    """Holds each rank's latest statuses, so that comparing them costs no collective."""

    def __init__(self) -> None:
        self._statuses_by_rank: dict[int, Mapping[ReplicaKey, ReplicaStatus]] = {}
        self._pending_keys: set[ReplicaKey] = set()
        self._failed_job_counts: dict[int, int] = {}
        """By rank. A failure increases only those of its job's ranks."""

    def share_failed_job_count(self, ranks: Sequence[int]) -> int:
        """Raises the counts of a job's `ranks` to their maximum, so that they recover together."""
        count = max(self._failed_job_counts.get(rank, 0) for rank in ranks)
        self._failed_job_counts |= dict.fromkeys(ranks, count)
        return count

    def select_pending_keys(self, ranks: Sequence[int]) -> list[ReplicaKey]:
        """Returns the replicas that need synchronization, and that lie within `ranks`."""
        return sorted(key for key in self._pending_keys if set(key.ranks) <= set(ranks))

    def record_results(self, job: Job) -> str:
        """Shows a notice if `job` has succeeded, and has left weights that differ by rank.

        Returns what completes "the cell ..." if no rank has the complete weights, and otherwise "".
        """
        if job.request.own_world_ranks:  # whose replicas end with it
            return ""
        changed_keys = set()
        for rank, reported in job.get_replica_statuses().items():
            previous = self._statuses_by_rank.get(rank, {})
            changed_keys |= {key for key in reported if reported[key] != previous.get(key)}
            self._statuses_by_rank[rank] = reported
        if job.failures or job.pending_ranks:
            self._pending_keys |= changed_keys
            return ""
        self._pending_keys -= set(job.request.replicas_to_synchronize)
        notices, error = [], ""
        for key in sorted(changed_keys):
            statuses = {
                rank: status
                for rank in key.ranks
                if (status := self._statuses_by_rank.get(rank, {}).get(key))
            }
            if len(statuses) < len(key.ranks):
                continue
            error = error or _describe_partial_write(key, statuses, job.id)
            if len({s.sharded.ignored_checksum for s in statuses.values() if s.sharded}) > 1:
                notices.append(
                    f"The parameters that {key.name.label} ignores now differ between "
                    f"{format_ranks(key.ranks)}. FSDP neither broadcasts nor averages them. To make"
                    " them equal, pass them to nbdist.torch.broadcast_parameters, or shard them."
                )
            if not have_diverged(statuses):
                continue
            self._pending_keys.add(key)
            if have_different_weights(statuses):
                notices.append(
                    f"The weights of {key.name.label} now differ between {format_ranks(key.ranks)}."
                    f" The next cell on all of them begins by giving them the weights and "
                    f"optimizer state of rank {select_source_rank(statuses)}."
                )
        for notice in dict.fromkeys(notices):
            job.observer.on_notice(notice)
        return error

    def record_failure(self, ranks: Sequence[int]) -> None:
        """`ranks` may have stopped at different lines, even if their statuses are equal."""
        self._failed_job_counts |= dict.fromkeys(ranks, self.share_failed_job_count(ranks) + 1)
        for rank in ranks:
            self._pending_keys.update(self._statuses_by_rank.get(rank, ()))


def _describe_partial_write(key: ReplicaKey, statuses: Statuses, job_id: int) -> str:
    """Returns "" unless the job has written to only some of the shards of a sharded model."""
    write_counts = {
        rank: status.write_count if status.modified_job_id == job_id else 0
        for rank, status in statuses.items()
    }
    shard_write_counts = {
        max(write_counts[rank] for rank in status.sharded.holder_ranks)
        for status in statuses.values()
        if status.sharded
    }
    if len(shard_write_counts) < 2:
        return ""
    writer_ranks = [rank for rank in statuses if write_counts[rank] > min(shard_write_counts)]
    return (
        f"has changed the weights of {key.name.label} only on {format_ranks(writer_ranks)}. Each "
        "rank holds a shard, so the model now mixes old and new weights. Make the change on all "
        "ranks. To load a file that only rank 0 reads, call set_model_state_dict on all ranks, "
        "with StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)."
    )
