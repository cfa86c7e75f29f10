"""Merges output that is equal on several ranks, and puts their displays in rank order."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from nbdist.protocol.ranks import STREAM_NAMES

type OutputItem = tuple[str, Any]
"""A stream's name and one line, a Jupyter message's type and content, or a live row's event."""
type OutputBlock = tuple[list[int], list[OutputItem]]
"""Ranks, and consecutive items that all of them produced."""

_MERGE_TIMEOUT_SECONDS = 0.25  # longer than the interval between a rank's batches of output
_DISPLAY_TIMEOUT_SECONDS = 3  # for a lower rank's display, which may never come
DISPLAY_TYPES = ("display_data", "execute_result")
_LOOKAHEAD_COUNT = 20
_BULK_THRESHOLD_ITEMS = 300  # longer queues are compared whole, not item by item


class OutputDeduplicator:
    """Queues each rank's output until all running ranks have some, or a timeout expires."""

    def __init__(self, ranks: Iterable[int]) -> None:
        self.running_ranks = set(ranks)
        """The ranks that may still produce output."""
        self._queues: dict[int, list[OutputItem]] = {}
        self._arrival_times: dict[int, list[float]] = {}
        self._added_display_counts: Counter[int] = Counter()
        self._popped_display_counts: Counter[int] = Counter()

    def add_items(self, rank: int, items: Sequence[OutputItem]) -> None:
        self._queues.setdefault(rank, []).extend(items)
        self._arrival_times.setdefault(rank, []).extend([time.monotonic()] * len(items))
        self._added_display_counts[rank] += _count_displays(items)

    def pop_blocks(self, flush: bool = False) -> Iterator[OutputBlock]:
        """Yields the output that is ready, in each rank's order.

        With `flush`, it does not wait for equal output. That yields everything if no rank runs.
        """
        while ranks := sorted(rank for rank, queue in self._queues.items() if queue):
            if not (ready_ranks := list(self._iterate_ready_ranks(ranks))):
                return
            oldest_time = min(self._arrival_times[rank][0] for rank in ready_ranks)
            is_due = flush or oldest_time < time.monotonic() - _MERGE_TIMEOUT_SECONDS
            if not (is_due or self.running_ranks.issubset(ranks)):
                return
            if max(len(self._queues[rank]) for rank in ranks) > _BULK_THRESHOLD_ITEMS:
                yield from self._pop_bulk_blocks(ranks)
                continue
            head = self._queues[self._select_next_rank(ready_ranks, oldest_time)][0]
            yield self._pop_block([rank for rank in ranks if self._queues[rank][0] == head], 1)

    def _iterate_ready_ranks(self, ranks: list[int]) -> Iterator[int]:
        """Omits a rank whose next item is a display that must follow a lower rank's.

        A rank's nth display waits for the nth of each lower rank, until a timeout. Displays that
        end a rank's output, such as the cell's value, wait for all of the lower ranks' displays.
        """
        cutoff_time = time.monotonic() - _DISPLAY_TIMEOUT_SECONDS
        popped_counts = self._popped_display_counts
        # Of the lower ranks that have a display queued, and of those that are running.
        min_queued_count = min_running_count = math.inf
        for rank in sorted(self.running_ranks.union(ranks)):
            queue, count = self._queues.get(rank), popped_counts[rank]
            if queue and queue[0][0] not in DISPLAY_TYPES:
                yield rank
            elif queue:
                is_last = rank not in self.running_ranks and not _contains_text(queue)
                is_expired = not is_last and self._arrival_times[rank][0] < cutoff_time
                lower_count = min(min_queued_count, math.inf if is_expired else min_running_count)
                if lower_count == math.inf or (lower_count > count and not is_last):
                    yield rank
            if self._added_display_counts[rank] > count:
                min_queued_count = min(min_queued_count, count)
            if rank in self.running_ranks:
                min_running_count = min(min_running_count, count)

    def _select_next_rank(self, ranks: list[int], oldest_time: float) -> int:
        """Returns the lowest rank among those whose output arrived first.

        A rank is skipped if its first item is further back in another queue, to be merged later.
        """
        cutoff_time = oldest_time + _MERGE_TIMEOUT_SECONDS / 2
        ranks = sorted(ranks, key=lambda rank: self._arrival_times[rank][0] > cutoff_time)
        for rank in ranks[:_LOOKAHEAD_COUNT]:
            head = self._queues[rank][0]
            queues = (self._queues[other_rank] for other_rank in ranks)
            if not any(queue[0] != head and head in queue[1:_LOOKAHEAD_COUNT] for queue in queues):
                return rank
        return ranks[0]

    def _pop_bulk_blocks(self, ranks: list[int]) -> Iterator[OutputBlock]:
        item_count = min(len(self._queues[rank]) for rank in ranks)
        prefix = self._queues[ranks[0]][:item_count]
        if all(self._queues[rank][:item_count] == prefix for rank in ranks[1:]):
            yield self._pop_block(ranks, item_count)
        else:
            yield from (self._pop_block([rank], len(self._queues[rank])) for rank in ranks)

    def _pop_block(self, ranks: list[int], item_count: int) -> OutputBlock:
        items = self._queues[ranks[0]][:item_count]
        self._popped_display_counts.update(dict.fromkeys(ranks, _count_displays(items)))
        for rank in ranks:
            del self._queues[rank][:item_count], self._arrival_times[rank][:item_count]
        return ranks, items


def _count_displays(items: Iterable[OutputItem]) -> int:
    return sum(item_type in DISPLAY_TYPES for item_type, _ in items)


def _contains_text(items: Iterable[OutputItem]) -> bool:
    return any(item_type in STREAM_NAMES for item_type, _ in items)
