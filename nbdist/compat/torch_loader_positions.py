"""Reads and sets a `DataLoader`'s position in its pass, which its iterator keeps private.

A sampler cannot tell the position, because workers prefetch. torch has no hook at a pass's start.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader


def surround_loader_iter(start_pass: Callable[[Any, Callable[[], Any]], Any]) -> None:
    """Makes `iter(loader)` return `start_pass(loader, create_iterator)`."""
    original_iter = DataLoader.__iter__

    @functools.wraps(original_iter)
    def create_iterator(loader: Any) -> Any:
        return start_pass(loader, lambda: original_iter(loader))

    DataLoader.__iter__ = create_iterator  # type: ignore[method-assign]


def get_batch_count(iterator: Any) -> int:
    """The number of batches that `iterator` has yielded in its current pass."""
    return int(iterator._num_yielded)


def skip_batches(iterator: Any, batch_count: int) -> None:
    """Workers load the skipped batches, so that their random generators advance as before."""
    for _ in range(batch_count):
        if iterator._num_workers:
            iterator._next_data()
        else:
            iterator._next_index()
    iterator._num_yielded = batch_count
