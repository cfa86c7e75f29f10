"""Completes the lists that steps append to, such as `self.outputs`, with all ranks' items.

They are complete while an epoch's last hooks run, and when a job returns to the kernel. In between,
each rank keeps only its own items, so that code which gathers them itself finds no duplicates.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import is_, itemgetter
from typing import Any

import numpy as np

from nbdist.collectives import allgather_object, rank

from .attributes import Path, list_attributes, resolve_parent

# Every step searches for lists. A larger dict, such as a vocabulary, counts only if it holds lists.
_MAX_SEARCHED_ENTRIES = 64
_MAX_PATH_LENGTH = 4


@dataclass
class _AppendLog:
    """The ranges that this epoch's steps have appended to a list."""

    start: int
    ends: list[tuple[int, int]] = field(default_factory=list)
    """Each step's index, and the list's length after it."""


class OutputMerger:
    """Tracks the lists among the attributes of `owners`, for training or for evaluation."""

    def __init__(self, owners: Sequence[object], is_training: bool) -> None:
        self._owners = owners
        self._is_training = is_training
        self._step_index = 0
        self._list_ends: dict[Path, tuple[int, list[Any]]] = {}
        """Each list's length and last item before the current step."""
        self._append_logs: dict[Path, _AppendLog] = {}
        self._versions: dict[Path, tuple[list[Any], list[Any]]] = {}
        """This rank's items and all ranks' items of each list, as of its last merge."""

    def begin_step(self) -> None:
        self._list_ends = {path: (len(items), items[-1:]) for path, items in self._find_lists()}

    def end_step(self, is_padding: bool) -> None:
        """Records what the step has appended, or removes it if `is_padding`."""
        self._step_index += 1
        for path, items in self._find_lists():
            length, tail = self._list_ends.get(path, (0, []))
            if len(items) < length or (tail and items[length - 1] is not tail[0]):
                self._append_logs.pop(path, None)  # cleared or replaced, so not a collection
            elif is_padding:
                del items[length:]
            elif len(items) > length:
                log = self._append_logs.get(path)
                if not log or log.ends[-1][1] > length:
                    log = self._append_logs[path] = _AppendLog(length)
                log.ends.append((self._step_index, len(items)))

    def gather_items(self) -> set[int]:
        """Exchanges this epoch's items. A collective. Returns the indices of their owners."""
        lists, logs, self._append_logs = dict(self._find_lists()), self._append_logs, {}
        logs = {
            path: log for path, log in logs.items() if len(lists.get(path, ())) >= log.ends[-1][1]
        }
        own_chunks = {path: _split_chunks(lists[path], log) for path, log in logs.items()}
        chunks_by_path: defaultdict[Path, list[tuple[int, list[Any]]]] = defaultdict(list)
        for source, chunks in enumerate(allgather_object(own_chunks)):
            for path, path_chunks in (own_chunks if source == rank() else chunks).items():
                chunks_by_path[path] += path_chunks
        for path, path_chunks in chunks_by_path.items():
            parent = resolve_parent(self._owners, path)
            if parent is None or self._is_step_history(path_chunks):
                continue
            items = parent.setdefault(path[-1], [])
            log = logs.get(path)
            start, end = (log.start, log.ends[-1][1]) if log else (len(items),) * 2
            new_items = [x for _, chunk in sorted(path_chunks, key=itemgetter(0)) for x in chunk]
            merged = self._get_complete_items(path, items[:start]) + new_items + items[end:]
            self._versions[path] = items.copy(), merged
        return {path[0] for path in chunks_by_path}

    def complete_lists(self, excluded_owners: set[int]) -> None:
        """Puts all ranks' items into the lists."""
        for path, items in self._find_lists():
            if path in self._versions and path[0] not in excluded_owners:
                items[:] = self._get_complete_items(path, items)

    def restore_lists(self) -> None:
        """Undoes `complete_lists`, except in lists that have been cleared or reordered since."""
        for path, items in self._find_lists():
            if path in self._versions:
                own_items, all_items = self._versions[path]
                if _has_prefix(items, all_items):
                    items[: len(all_items)] = own_items
                elif not own_items or not _has_prefix(items, own_items):
                    del self._versions[path]

    def _get_complete_items(self, path: Path, items: list[Any]) -> list[Any]:
        own_items, all_items = self._versions.get(path, ([], []))
        return all_items + items[len(own_items) :] if _has_prefix(items, own_items) else items

    def _is_step_history(self, chunks: list[tuple[int, list[Any]]]) -> bool:
        """One scalar per training step, such as the loss. One process would have no more."""
        return self._is_training and all(
            len(chunk) == 1 and (np.isscalar(chunk[0]) or getattr(chunk[0], "ndim", None) == 0)
            for _, chunk in chunks
        )

    def _find_lists(self) -> list[tuple[Path, list[Any]]]:
        return _find_nested_lists(list_attributes(self._owners))


def _find_nested_lists(entries: list[tuple[Path, Any]]) -> list[tuple[Path, list[Any]]]:
    lists = []
    for path, value in entries:
        if isinstance(value, list):
            lists.append((path, value))
        elif isinstance(value, dict) and len(path) < _MAX_PATH_LENGTH:
            is_small = len(value) <= _MAX_SEARCHED_ENTRIES
            if is_small or isinstance(next(iter(value.values())), list):
                lists += _find_nested_lists([((*path, key), item) for key, item in value.items()])
    return lists


def _split_chunks(items: list[Any], log: _AppendLog) -> list[tuple[int, list[Any]]]:
    starts = [log.start, *(end for _, end in log.ends[:-1])]
    return [(step, items[start:end]) for start, (step, end) in zip(starts, log.ends, strict=True)]


def _has_prefix(items: list[Any], prefix: list[Any]) -> bool:
    return len(items) >= len(prefix) and all(map(is_, items, prefix))
