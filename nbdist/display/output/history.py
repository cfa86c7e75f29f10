"""Implements `clear_output` so that a rank clears only the output that it produced."""

from collections import deque

from .deduplication import OutputBlock, OutputItem

_MAX_BLOCKS = 40
MAX_ITEMS_PER_BLOCK = 200


class OutputHistory:
    """A cell's recent output. Jupyter can only clear a whole cell, so this is replayed after."""

    def __init__(self) -> None:
        self.blocks: deque[OutputBlock] = deque(maxlen=_MAX_BLOCKS)
        self.needs_replay = False
        """Whether the cell still shows output that a rank has cleared."""
        self._ranks_pending_clear: set[int] = set()

    def clear_ranks(self, ranks: list[int], wait: bool) -> None:
        """Removes the output of `ranks`: now, or with `wait` when each produces its next."""
        self._ranks_pending_clear.update(ranks)
        if not wait:
            self._remove_ranks(set(ranks))

    def add_block(self, ranks: list[int], items: list[OutputItem]) -> None:
        if cleared_ranks := self._ranks_pending_clear.intersection(ranks):
            self._remove_ranks(cleared_ranks)
        self.blocks.append((ranks, items[-MAX_ITEMS_PER_BLOCK:]))

    def _remove_ranks(self, cleared_ranks: set[int]) -> None:
        blocks = [
            ([rank for rank in ranks if rank not in cleared_ranks], items)
            for ranks, items in self.blocks
        ]
        self.blocks = deque(((ranks, items) for ranks, items in blocks if ranks), _MAX_BLOCKS)
        self._ranks_pending_clear -= cleared_ranks
        self.needs_replay = True
