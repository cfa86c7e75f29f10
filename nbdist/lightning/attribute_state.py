"""Copies the plain attributes of a model or callback from rank 0 into the kernel's."""

import warnings
from collections import UserDict, UserList, deque
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, fields, is_dataclass
from datetime import date, timedelta
from enum import Enum
from numbers import Number
from pathlib import PurePath
from types import NoneType, SimpleNamespace
from typing import Any, Self

import numpy as np
from lightning.pytorch import Trainer
from torch import Tensor, nn

from .attributes import list_owners
from .digests import compute_digest

_PLAIN_TYPES = (
    *(Tensor, np.ndarray, np.generic, Number, NoneType),
    *(str, bytes, range, Enum, PurePath, date, timedelta),
)


@dataclass
class AttributeState:
    """An object's plain attributes after a job."""

    values: dict[str, Any]
    retained_names: set[str]
    """The attributes that still hold the object that they held before the job."""

    @classmethod
    def capture_state(cls, owner: object, initial_attributes: Mapping[str, Any]) -> Self:
        values = _get_plain_attributes(owner)
        return cls(
            values, {name for name in values if initial_attributes.get(name) is values[name]}
        )

    def restore_state(self, owner: object) -> None:
        """Refills retained containers in place, since the user may hold references to them."""
        attributes = vars(owner)
        for name, value in self.values.items():
            if not (name in self.retained_names and _refill_container(attributes.get(name), value)):
                attributes[name] = value


def _refill_container(target: Any, source: Any) -> bool:
    """Returns False if `target` is not a mutable container."""
    if isinstance(target, list | deque | UserList):
        target.clear()
        target.extend(source)
    elif isinstance(target, dict | UserDict | set):
        target.clear()
        target.update(source)
    elif _is_record(target) and hasattr(target, "__dict__"):
        vars(target).update(vars(source))
    else:
        return False
    return True


def _is_record(value: object) -> bool:
    return isinstance(value, SimpleNamespace) or (is_dataclass(value) and not callable(value))


def _get_plain_attributes(owner: object) -> dict[str, Any]:
    """The public attributes that hold plain data, such as a list of losses.

    Other objects might not be picklable, or would replace the kernel's objects with copies.
    """
    return {
        name: value
        for name, value in vars(owner).items()
        if not name.startswith("_") and _is_plain_data(value)
    }


def _is_plain_data(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(map(_is_plain_data, value.items()))
    if isinstance(value, _PLAIN_TYPES):
        return not isinstance(value, nn.Parameter)
    if isinstance(value, list | tuple | Set | deque | UserList):
        return all(map(_is_plain_data, value))
    if _is_record(value):
        return all(_is_plain_data(item) for _, item in _list_fields(value))
    return type(value).__module__.startswith("pandas")


def _list_fields(record: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(record, SimpleNamespace):
        return vars(record).items()
    return ((field.name, getattr(record, field.name, None)) for field in fields(record))


def compute_attribute_digests(trainer: Trainer) -> dict[str, bytes]:
    """Hashes the user's attributes that return to the kernel, by their qualified names."""
    return {
        f"{type(owner).__name__}.{name}": compute_digest(value)
        for owner in list_owners(trainer)
        for name, value in _get_plain_attributes(owner).items()
    }


def warn_of_partial_attributes(digests_by_rank: Sequence[dict[str, bytes]]) -> None:
    """Names the attributes that still differ between ranks, since no rule combines them."""
    first, *others = digests_by_rank
    names = [name for name in first if any(other.get(name) != first[name] for other in others)]
    if names:
        warnings.warn(
            f"{', '.join(names)} differed between ranks, and came back from rank 0, which saw only "
            "its own batches. To cover all, append to a list, add with +=, or use self.log.",
            stacklevel=1,
        )
