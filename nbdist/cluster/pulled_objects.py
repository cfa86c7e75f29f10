"""Remembers which objects came from the ranks, so that a push can tell them from new ones."""

import itertools
import weakref
from collections.abc import Mapping
from typing import Any

_MAX_ITEM_COUNT = 64  # of a container, which cannot be referenced weakly itself
_pulled_objects: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def record_pulled_objects(variables: Mapping[str, Any]) -> None:
    for value in variables.values():
        _pulled_objects.update({id(part): part for part in _list_instances(value)})


def find_pulled_names(variables: Mapping[str, Any]) -> list[str]:
    """Returns the names whose values are, or directly contain, results of a pull."""
    return [
        name
        for name, value in variables.items()
        if any(id(part) in _pulled_objects for part in _list_instances(value))
    ]


def _list_instances(value: Any) -> list[Any]:
    items = value.values() if isinstance(value, dict) else value
    parts = items if isinstance(value, dict | list | tuple) else [value]
    return [p for p in itertools.islice(parts, _MAX_ITEM_COUNT) if type(p).__weakrefoffset__]
