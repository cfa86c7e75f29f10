"""Knows which of a rank's variables still hold the value that a push gave all ranks."""

import pickle
from collections.abc import Mapping
from types import FunctionType, SimpleNamespace
from typing import Any

import xxhash

from .pickling import Pickler
from .receiver import pushed_checksums


def record_pushed_values(variables: Mapping[str, Any], has_all_ranks: bool) -> None:
    """`has_all_ranks` is whether every rank has received `variables`."""
    for name, value in variables.items():
        pushed_checksums.pop(name, None)
        if has_all_ranks and (checksum := _compute_checksum(value)) is not None:
            pushed_checksums[name] = checksum


def is_pushed_and_unchanged(name: str, value: Any) -> bool:
    return name in pushed_checksums and pushed_checksums[name] == _compute_checksum(value)


def _compute_checksum(value: Any) -> int | None:
    """Is comparable only within this process. None if `value` cannot be pickled."""
    checksum = xxhash.xxh3_64()  # every push waits for it, and a CRC takes 9 times as long

    def add_bytes(data: Any) -> None:
        checksum.update(pickle.PickleBuffer(data).raw())

    try:
        _ChecksumPickler(SimpleNamespace(write=add_bytes), add_bytes).dump(value)
    except Exception:
        return None
    return checksum.intdigest()


class _ChecksumPickler(Pickler):
    """Writes the id of a function or class, whose globals and caches are not part of a value."""

    def reducer_override(self, value: Any) -> Any:
        if issubclass(type(value), type | FunctionType) and value is not int:
            return int, (id(value),)
        return super().reducer_override(value)
