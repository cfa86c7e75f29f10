"""Combines the counters, dicts and sets that the ranks' evaluation steps fill."""

import copy
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from nbdist.collectives import allgather_object

from .attributes import Path, list_attributes, resolve_parent
from .bytecode import find_counter_names

_SUMMABLE_TYPES = (int, float, np.number, np.ndarray, torch.Tensor)


class AccumulatorMerger:
    """Tracks one evaluation epoch, from the attributes' values at its first step.

    Args:
        owners: The model and the user's callbacks.
        method_names: The hooks of a step. What they add to with `+=` is a counter.
    """

    def __init__(self, owners: Sequence[object], method_names: Sequence[str]) -> None:
        self._owners = owners
        self._counter_names = [find_counter_names(owner, method_names) for owner in owners]
        self._initial_counters = self._copy_counters()
        self._initial_entries = self._get_entries()

    @contextmanager
    def discard_changes(self) -> Iterator[None]:
        """Undoes what a padding step adds to the counters. Its entries repeat a real step's."""
        saved = self._copy_counters()
        yield
        for path, value in self._copy_counters().items():
            self._set_value(path, saved.get(path, value * 0))

    def merge_values(self, excluded_owners: set[int]) -> bool:
        """Gives every rank all ranks' changes, and returns whether there were any. A collective."""
        deltas = {
            path: value - initial
            for path, value in self._copy_counters().items()
            if np.shape(initial := self._initial_counters.get(path, 0)) in ((), np.shape(value))
        }
        entries = {
            path: value
            for path, value in self._get_entries().items()
            if path not in deltas and self._initial_entries.get(path, self) is not value
        }
        totals, new_entries = dict(self._initial_counters), {}
        for rank_deltas, rank_entries in allgather_object((deltas, entries)):
            for path, delta in rank_deltas.items():
                new_entries[path] = totals[path] = totals.get(path, 0) + delta
            new_entries |= {path: v for path, v in rank_entries.items() if path not in entries}
        merged = {path: v for path, v in new_entries.items() if path[0] not in excluded_owners}
        for path, value in merged.items():
            self._set_value(path, value)
        return bool(merged)

    def _copy_counters(self) -> dict[Path, Any]:
        counters = {}
        for path, value in list_attributes(self._owners):
            if path[1] in self._counter_names[path[0]] or isinstance(value, Counter):
                items = value.items() if isinstance(value, dict) else ()
                for item_path, item in [(path, value), *(((*path, k), v) for k, v in items)]:
                    if isinstance(item, _SUMMABLE_TYPES):
                        counters[item_path] = (
                            item.clone() if torch.is_tensor(item) else copy.copy(item)
                        )
        return counters

    def _get_entries(self) -> dict[Path, Any]:
        """A set's members count as entries whose value is None. Lists are merged elsewhere."""
        return {
            (*path, key): item
            for path, value in list_attributes(self._owners)
            if isinstance(value, dict | set)
            for key, item in (value if isinstance(value, dict) else dict.fromkeys(value)).items()
            if not isinstance(item, list)
        }

    def _set_value(self, path: Path, value: Any) -> None:
        parent = resolve_parent(self._owners, path)
        if isinstance(parent, set):
            parent.add(path[-1])
        elif parent is not None:
            parent[path[-1]] = value
