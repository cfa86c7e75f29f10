"""Copies a DataLoader with other attributes. torch freezes them, and subclasses' constructors vary.

DataLoader workers import this module to unpickle `collate_with_count`, so it imports little.
"""

import copy
from collections.abc import Callable
from typing import Any


def copy_loader(loader: Any, **attributes: Any) -> Any:
    """The copy has `attributes`, yields batches in order, and shares no persistent workers."""
    duplicate = copy.copy(loader)
    vars(duplicate).update(attributes, in_order=True, _iterator=None)
    return duplicate


def collate_with_count(collate_fn: Callable[[Any], Any], samples: Any) -> tuple[int, Any]:
    """Returns the sample count with the batch, whose shape does not reliably tell it."""
    return len(samples), collate_fn(samples)
