"""Reads a map's items a little ahead of the ranks, and hands them out in chunks."""

import operator
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any

from nbdist.protocol.maps import MAX_CHUNK_BYTES, SCALAR_TYPES, Item
from nbdist.serialization.views import dump_compactly

from .outcomes import OutcomeTable

_MAX_QUEUED_ITEMS = 100_000
_MAX_SCALAR_CHARACTERS = 256
_READ_SECONDS = 0.02  # after which a slow iterable's items are handed out


class ItemQueue:
    """Only the caller's thread reads, since an iterable may be bound to it. Any thread pops."""

    def __init__(self, iterables: Sequence[Iterable[Any]], outcomes: OutcomeTable) -> None:
        self.read_count = 0
        self.is_exhausted = False
        self.read_error: Exception | None = None
        """What an iterable has raised."""
        self._length_hint = min(filter(None, map(operator.length_hint, iterables)), default=0)
        self._iterator = zip(*iterables, strict=False)
        self._outcomes = outcomes
        self._condition = threading.Condition()
        self._items: list[Item] = []
        self._byte_count = 0
        self._open_chunk_count = 0
        """Chunks that may still return items."""
        self._is_closed = False

    @property
    def expected_count(self) -> int | None:
        """The number of all items, if it is known."""
        if self.is_exhausted:
            return self.read_count
        return self._length_hint if self._length_hint >= self.read_count else None

    def read_items(self, partition_count: int) -> bool:
        """Returns whether it ran out of time before each partition had a full chunk."""
        if self.is_exhausted or self._is_closed:
            return False
        items: list[Item] = []
        max_count = _MAX_QUEUED_ITEMS - len(self._items)
        min_count = partition_count - len(self._items)
        free_bytes = partition_count * MAX_CHUNK_BYTES - self._byte_count
        if max_count <= 0 or (free_bytes <= 0 and min_count <= 0):
            return False
        deadline, is_exhausted, is_late = time.monotonic() + _READ_SECONDS, False, False
        byte_count = 0
        arguments_by_index, index = self._outcomes.arguments, self.read_count - 1
        try:
            for index, arguments in enumerate(islice(self._iterator, max_count), self.read_count):
                arguments_by_index[index] = arguments
                if SCALAR_TYPES.issuperset(map(type, arguments)) or all(map(_is_scalar, arguments)):
                    items.append((index, arguments))
                elif data := self._pickle_arguments(index, arguments):
                    items.append((index, data))
                    byte_count += len(data)
                    if byte_count >= free_bytes and len(items) >= min_count:
                        break
                if is_late := time.monotonic() > deadline:
                    break
            else:
                is_exhausted = index + 1 - self.read_count < max_count
        except Exception as error:
            self.read_error, is_exhausted = error, True
        with self._condition:
            self.read_count, self.is_exhausted = index + 1, is_exhausted
            self._items += items
            self._byte_count += byte_count
            self._condition.notify_all()
        return is_late

    def pop_chunk(self, get_size: Callable[[int], int]) -> list[Item]:
        """Waits for items, or returns [] if none can follow. `close_chunk` must follow a chunk.

        Args:
            get_size: Takes the number of items that are left, and returns the most to take.
        """
        with self._condition:
            self._condition.wait_for(
                lambda: (
                    self._items
                    or self._is_closed
                    or (self.is_exhausted and not self._open_chunk_count)
                )
            )
            if self._is_closed or not self._items:
                return []
            unread_count = (self.expected_count or self.read_count) - self.read_count
            size = min(get_size(len(self._items) + unread_count), len(self._items))
            chunk = self._items[:size]
            if self._byte_count:
                chunk = _limit_bytes(chunk)
                self._byte_count -= _count_bytes(chunk)
            del self._items[: len(chunk)]
            self._open_chunk_count += 1
            return chunk

    def return_items(self, items: list[Item]) -> None:
        with self._condition:
            self._items[:0] = items
            self._byte_count += _count_bytes(items)
            self._condition.notify_all()

    def close_chunk(self) -> None:
        with self._condition:
            self._open_chunk_count -= 1
            self._condition.notify_all()

    def close(self) -> None:
        """Hands out no further item."""
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()

    def _pickle_arguments(self, index: int, arguments: tuple[Any, ...]) -> bytes | None:
        """Each item has its own pickle, so it shares no object with others of its chunk."""
        try:
            return dump_compactly(arguments)
        except Exception as error:
            self._outcomes.record_error(index, "the item cannot be pickled", error)
            return None


def _is_scalar(value: object) -> bool:
    """Includes a short string. A long one must count towards a chunk's bytes."""
    if type(value) is str:
        return len(value) <= _MAX_SCALAR_CHARACTERS
    return type(value) in SCALAR_TYPES


def _limit_bytes(items: list[Item]) -> list[Item]:
    """Returns the first items that fit in a chunk, and at least one."""
    byte_count = 0
    for position, (_, data) in enumerate(items):
        if type(data) is bytes and (byte_count := byte_count + len(data)) > MAX_CHUNK_BYTES:
            return items[: max(position, 1)]
    return items


def _count_bytes(items: list[Item]) -> int:
    return sum(len(data) for _, data in items if type(data) is bytes)
