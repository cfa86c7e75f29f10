"""Digests of values that are comparable between ranks, which pickles are not.

A pickle depends on hash randomization, on which strings are shared, and on the ids of classes.
"""

import hashlib
import pickle
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from nbdist.compat.cloudpickle import is_pickled_by_reference

from .functions import FunctionReducer
from .pickling import Pickler

_GENERATOR_TYPES = (random.Random, np.random.RandomState, np.random.BitGenerator)


@dataclass(frozen=True)
class Fingerprint:
    """What a rank reports about one variable."""

    digest: str
    is_rank_specific: bool
    """Whether it holds a random generator or the rank's number, which usually differ by rank."""


@dataclass(frozen=True)
class RankSpecific:
    """Marks a random generator of another library, whose `state` is digested."""

    state: object


def compute_fingerprints(
    variables: Mapping[str, Any],
    namespace: dict[str, Any],
    rank_numbers: set[int],
    summarize: Callable[[Any], Any],
) -> dict[str, Fingerprint]:
    """Returns the fingerprints of `variables`, and of the globals that their functions use.

    Args:
        variables: The values by name.
        namespace: The globals of the notebook's functions.
        rank_numbers: This process's global and local rank.
        summarize: Returns what to digest instead of an object, or None for the object itself.
    """
    fingerprints: dict[str, Fingerprint] = {}
    pending = dict(variables)
    while pending:
        name, value = pending.popitem()
        pickler = _DigestPickler(rank_numbers, summarize)
        try:
            pickler.dump({name: value})
        except Exception as error:
            raise TypeError(f"{name} cannot be pickled: {error}") from None
        fingerprints[name] = Fingerprint(pickler.hash.hexdigest(), pickler.is_rank_specific)
        new_names = (pickler.global_names & namespace.keys()) - fingerprints.keys()
        pending |= {name: namespace[name] for name in new_names}
    return fingerprints


class _DigestPickler(Pickler):
    """Writes into a hash. A persistent id stands for each object whose pickle is not canonical."""

    def __init__(self, rank_numbers: set[int], summarize: Callable[[Any], Any]) -> None:
        self.hash = hashlib.sha256()
        super().__init__(SimpleNamespace(write=self.hash.update), self._add_buffer)
        self.global_names: set[str] = set()
        self.is_rank_specific = False
        self._rank_numbers, self._summarize = rank_numbers, summarize
        self._visited_code: set[object] = set()

    def _add_buffer(self, buffer: pickle.PickleBuffer) -> None:
        self.hash.update(buffer.raw())

    def persistent_id(self, value: Any) -> Any:
        if type(value) is str:
            return repr(value)  # a new object, so that it is never a reference to an earlier one
        if type(value) in (set, frozenset):
            return sorted(value, key=repr)
        if isinstance(value, FunctionType | type):
            return value.__qualname__, self._list_code_parts(value)
        summary = self._summarize(value)
        self.is_rank_specific |= (
            isinstance(value, _GENERATOR_TYPES)
            or isinstance(summary, RankSpecific)
            or (type(value) is dict and any(map(self._is_rank_entry, value, value.values())))
        )
        return summary

    def _is_rank_entry(self, key: object, value: object) -> bool:
        """Matches variables and attributes such as `rank` and `LOCAL_RANK`."""
        is_named_rank = isinstance(key, str) and key.lower().rpartition("_")[2] == "rank"
        return is_named_rank and type(value) is int and value in self._rank_numbers

    def _list_code_parts(self, value: Any) -> list[Any]:
        """Returns the data that a function or class carries, and records the globals it uses."""
        if value in self._visited_code or is_pickled_by_reference(value):
            return []
        self._visited_code.add(value)
        if isinstance(value, type):
            # Python and nbdist cache private data in a class, on those ranks that pickled it.
            members = {
                name: item
                for name, item in vars(value).items()
                if "annotat" not in name and (callable(item) or not name.startswith(("__", "_abc")))
            }
            return [value.__bases__, members]
        used, _, cell_values, _ = FunctionReducer().reduce_function(value)[2]
        if used.origin == "main":
            self.global_names.update(used.values)
        closure = {value.__code__.co_freevars[index]: item for index, item in cell_values.items()}
        return [closure, value.__defaults__, value.__kwdefaults__]
