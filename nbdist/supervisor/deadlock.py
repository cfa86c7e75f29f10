"""Compares periodic snapshots of a job's ranks, to distinguish slow ranks from deadlocked ones."""

import time
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Protocol

from nbdist.protocol import RankSnapshot
from nbdist.system.rank_format import format_rank_table, format_ranks
lazy from nbdist.engine.stack_format import format_frame, select_user_frames

SUSPENDED_STATE = "suspended by a signal or a native debugger"
_MIN_PERIOD_SECONDS = 0.4
_PERIOD_SECONDS_PER_RANK = 0.02  # each snapshot takes some of the ranks' time
# A package's thread that shows no sign of using collectives may still run a callback that does.
_PACKAGE_THREAD_TIMEOUT_SECONDS = 30


class SnapshotSource(Protocol):
    """The connection to the ranks of a cluster or a script."""

    ranks: range

    def request_snapshots(self, ranks: Iterable[int]) -> dict[int, RankSnapshot]:
        """Returns a dict that fills as the ranks reply."""


class DeadlockDetector:
    """Tracks which ranks of one job make no progress, and which ranks they wait for.

    `get_world_rank` gives a rank's number within the job, which snapshots and messages use.
    """

    def __init__(
        self, connection: SnapshotSource, get_world_rank: Callable[[int], int] = lambda rank: rank
    ) -> None:
        self._get_world_rank = get_world_rank
        self._connection = connection
        self._period_seconds = max(
            _MIN_PERIOD_SECONDS, _PERIOD_SECONDS_PER_RANK * len(connection.ranks)
        )
        self._next_poll_time = time.monotonic() + self._period_seconds
        self._replies: dict[int, RankSnapshot] | None = None
        self._snapshots: dict[int, RankSnapshot | None] = {}
        """None for a rank that did not reply."""
        self._last_progress_times: dict[int, float] = {}
        self._stalled_snapshots: dict[int, RankSnapshot] = {}
        """Those that were equal in the last two polls, and so all held at one instant between."""

    def poll_ranks(self, ranks: Sequence[int]) -> None:
        """Once a period, evaluates the previous replies and requests new snapshots."""
        if (now := time.monotonic()) < self._next_poll_time:
            return
        if self._replies is not None:
            self._update_snapshots({rank: self._replies.get(rank) for rank in ranks}, now)
        self._replies = self._connection.request_snapshots(ranks)
        self._next_poll_time = now + self._period_seconds

    def get_deadlocked_ranks(self) -> list[int]:
        world_ranks = find_deadlocked_ranks(
            {
                self._get_world_rank(rank): snapshot
                for rank, snapshot in self._stalled_snapshots.items()
                if not snapshot.has_package_threads
                or self.get_stall_seconds(rank) > _PACKAGE_THREAD_TIMEOUT_SECONDS
            }
        )
        return sorted(r for r in self._stalled_snapshots if self._get_world_rank(r) in world_ranks)

    def describe_deadlock(self, ranks: Sequence[int]) -> str:
        """Completes "the cell ..." or "the script ..."."""
        return f"is deadlocked: the ranks wait for each other\n{self.describe_ranks(ranks)}"

    def get_stall_seconds(self, rank: int) -> float:
        """Returns the time since `rank` was last observed to make progress."""
        now = time.monotonic()
        return now - self._last_progress_times.get(rank, now)

    def is_waiting(self, rank: int) -> bool:
        return rank in self._stalled_snapshots and bool(self._stalled_snapshots[rank].waits)

    def is_ending(self, rank: int) -> bool:
        return bool((snapshot := self._snapshots.get(rank)) and snapshot.is_ending)

    def describe_ranks(self, ranks: Sequence[int], suspended_ranks: Container[int] = ()) -> str:
        """Returns a table of the line that each rank executes, and the ranks that it waits for."""
        return format_rank_table(
            {
                self._get_world_rank(rank): SUSPENDED_STATE
                if rank in suspended_ranks
                else _describe_snapshot(
                    self._stalled_snapshots.get(rank) or self._snapshots.get(rank)
                )
                for rank in ranks
            }
        )

    def _update_snapshots(self, snapshots: dict[int, RankSnapshot | None], now: float) -> None:
        unchanged = {
            rank: snapshot
            for rank, snapshot in snapshots.items()
            if rank in self._snapshots and snapshot == self._snapshots[rank]
        }
        self._last_progress_times = {
            rank: self._last_progress_times[rank] if rank in unchanged else now
            for rank in snapshots
        }
        stalled = {self._get_world_rank(r): s for r, s in unchanged.items() if s}
        self._stalled_snapshots = {
            rank: _resolve_torch_wait(s, stalled) for rank, s in unchanged.items() if s
        }
        self._snapshots = snapshots


def _resolve_torch_wait(
    snapshot: RankSnapshot, stalled_snapshots: Mapping[int, RankSnapshot]
) -> RankSnapshot:
    """Adds to `waits` the stalled ranks that have not matched `snapshot.torch_wait`."""
    if not (wait := snapshot.torch_wait):
        return snapshot
    absent_ranks = frozenset(
        rank
        for rank, peer in stalled_snapshots.items()
        if rank in wait.ranks
        and (counts := peer.torch_call_counts.get(wait.group_id)) is not None
        and sum(counts.get(name, 0) for name in wait.matching_names) < wait.call_count
    )
    if not absent_ranks:
        return snapshot._replace(blocked=False)
    return snapshot._replace(waits=(*snapshot.waits, absent_ranks))


def find_deadlocked_ranks(snapshots: Mapping[int, RankSnapshot]) -> list[int]:
    """Returns the largest set of blocked ranks in which every wait needs a rank of the set."""
    candidates = {rank for rank, snapshot in snapshots.items() if snapshot.blocked}
    while releasable_ranks := {
        rank
        for rank in candidates
        if not all(absent_ranks & candidates for absent_ranks in snapshots[rank].waits)
    }:
        candidates -= releasable_ranks
    return sorted(candidates)


def _describe_snapshot(snapshot: RankSnapshot | None) -> str:
    if snapshot is None:
        return "busy, and not responding"
    awaited_ranks = frozenset().union(*snapshot.waits)
    state = f"waiting for {format_ranks(awaited_ranks)}" if awaited_ranks else "busy"
    user_frames = select_user_frames(snapshot.stack)
    return f"{state} at {format_frame(user_frames[-1]) if user_frames else 'the end of the cell'}"
