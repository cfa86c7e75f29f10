"""Context managers that give mutable state its previous value back at their exit."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def preserve_mappings(*mappings: Any) -> Iterator[None]:
    """Restores the items of each dict or weak dictionary in place. The copies are shallow."""
    copies = [mapping.copy() for mapping in mappings]
    try:
        yield
    finally:
        for mapping, copy in zip(mappings, copies, strict=True):
            mapping.clear()
            mapping.update(copy)


@contextmanager
def suspend_mappings(*mappings: Any) -> Iterator[None]:
    """Like `preserve_mappings`, but the block begins with empty ones."""
    with preserve_mappings(*mappings):
        for mapping in mappings:
            mapping.clear()
        yield


@contextmanager
def replace_attributes(owner: object, /, **values: object) -> Iterator[None]:
    """Assigns `values` to existing attributes of `owner`, for the block."""
    previous = {name: getattr(owner, name) for name in values}
    try:
        for name, value in values.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in previous.items():
            setattr(owner, name, value)
