"""A summary of a data set that is comparable between ranks, at a cost independent of its size.

It reads only what is in memory, and never calls a data set's `__getitem__`, which may be slow or
random. Of a large array or list, it reads the same pseudo-random elements on every rank.
"""

import functools
import hashlib
import weakref
from collections.abc import Mapping, Sized
from os import PathLike
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, Dataset, StackDataset, Subset, TensorDataset

from nbdist.collectives.partition_conflicts import DataFingerprint
from nbdist.compat.datasets import get_dataset_fingerprint

_MAX_ELEMENTS = 65536  # an array up to this size is read completely
_MAX_SCALARS = 1024  # of a list, or of a larger array
_MAX_ITEMS = 64  # of a list of containers
_MAX_TABLE_BYTES = 1 << 20
_WEIGHTS = np.random.default_rng(0).uniform(-1, 1, _MAX_ELEMENTS)


_cached_fingerprints: dict[int, tuple[weakref.ref[Any], object, DataFingerprint]] = {}
"""By the id of a data set: a reference that removes the entry, its version and its fingerprint."""


def compute_data_fingerprint(data: object) -> DataFingerprint:
    builder = _FingerprintBuilder()
    builder.add_value(data, _MAX_ELEMENTS)
    return builder.build_fingerprint()


def clear_cached_fingerprints() -> None:
    """Makes later fingerprints reflect changes inside the user's own data set classes."""
    _cached_fingerprints.clear()


class _FingerprintBuilder:
    """`limit` is the number of elements that a method may read. It also ends reference cycles."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self._projections: list[tuple[float, float]] = []

    def build_fingerprint(self) -> DataFingerprint:
        self._add_text(len(self._projections))
        return DataFingerprint(self._hash.digest(), tuple(self._projections))

    def add_value(self, value: Any, limit: int) -> None:
        if not limit:
            return
        match value:
            case int() | bytes() | range():
                self._add_text(value[:_MAX_ITEMS] if isinstance(value, bytes) else value)
            case str() | PathLike():  # each rank may have a copy of the files in its own directory
                self._add_text(str(value).rpartition("/")[2][:_MAX_SCALARS])
            case float() | np.generic() | np.ndarray():
                self._add_array(np.asarray(value), limit)
            case torch.Tensor() if value.layout == torch.strided and not value.is_nested:
                self._add_array(value.detach(), limit)
            case list() | tuple():
                self._add_sequence(value, limit)
            case Mapping() if len(value) <= _MAX_ITEMS:
                self._add_sequence([value[key] for key in sorted(value, key=str)], limit)
            case Subset():
                self._add_parts([value.indices, value.dataset], limit)
            case TensorDataset() if hasattr(value, "tensors"):
                self._add_parts(value.tensors, limit)
            case ConcatDataset() | StackDataset():
                self.add_value(value.datasets, limit // 2)
            case _ if hasattr(type(value), "iloc"):  # pandas
                self._add_text(len(value))
                rows = value.iloc[_select_indices(len(value), _MAX_ITEMS)]
                self._add_sequence(rows.to_numpy().tolist(), limit)
            case Sized() if limit >= _MAX_SCALARS and hasattr(value, "__dict__"):
                self._add_dataset(value, limit)

    def _add_text(self, value: object) -> None:
        self._hash.update(f"{value!r},".encode())

    def _add_parts(self, parts: Any, limit: int) -> None:
        for part in parts:
            self.add_value(part, limit // 2 if isinstance(part, Dataset) else limit)

    def _add_sequence(self, items: Any, limit: int) -> None:
        self._add_text(len(items))
        is_flat = len(items) > 0 and isinstance(items[0], int | str)
        indices = _select_indices(len(items), min(limit, _MAX_SCALARS if is_flat else _MAX_ITEMS))
        for index in indices.tolist():
            self.add_value(items[index], limit // max(len(indices), 2))

    def _add_array(self, array: Any, limit: int) -> None:
        self._add_text(tuple(array.shape))
        if (size := int(np.prod(array.shape))) > limit:
            array = array[
                np.unravel_index(_select_indices(size, min(limit, _MAX_SCALARS)), array.shape)
            ]
        if isinstance(array, torch.Tensor):
            array = (array.cpu().double() if array.is_floating_point() else array).numpy(force=True)
        if array.dtype.kind in "biu":
            self._hash.update(array.tobytes())
        elif array.dtype.kind in "fc":
            values = array.real.astype(float).ravel()
            values[~np.isfinite(values)] = 0
            total = (values * _WEIGHTS[: len(values)]).sum()
            self._projections.append((float(total), float(np.sqrt(np.square(values).sum()))))
        elif array.dtype.kind in "OUS":
            self._add_sequence(array.ravel().tolist(), limit)

    def _add_dataset(self, data: Any, limit: int) -> None:
        """Reads `data` once for each version, since ranks fill its caches and counters unevenly."""
        key, own_fingerprint = id(data), get_dataset_fingerprint(data)
        columns = [] if own_fingerprint else _list_columns(data)
        version = len(data), own_fingerprint, list(map(id, columns))
        if key not in _cached_fingerprints or _cached_fingerprints[key][1] != version:
            builder = _FingerprintBuilder()
            builder._add_text(len(data))
            for column in _read_table_columns(data) if own_fingerprint else columns:
                if own_fingerprint or not _is_filled_lazily(column):
                    builder.add_value(column, limit // 2)
            reference = weakref.ref(data, lambda _: _cached_fingerprints.pop(key, None))
            _cached_fingerprints[key] = reference, version, builder.build_fingerprint()
        fingerprint = _cached_fingerprints[key][2]
        self._hash.update(fingerprint.digest)
        self._projections += fingerprint.projections


def _list_columns(data: Any) -> list[object]:
    """Returns the attributes that have an element for each sample. Others may differ by rank."""
    return [
        value
        for name, value in sorted(vars(data).items())
        if "cache" not in name.lower() and _get_length(value) == len(data)
    ]


def _is_filled_lazily(column: object) -> bool:
    """A list that contains None may hold the samples that this rank has loaded so far."""
    return isinstance(column, list) and any(
        column[index] is None for index in _select_indices(len(column), _MAX_SCALARS).tolist()
    )


def _get_length(value: Any) -> int | None:
    try:
        return None if isinstance(value, str | Mapping) else len(value)
    except TypeError, NotImplementedError:
        return None


def _read_table_columns(data: Any) -> list[object]:
    """Returns some undecoded rows of a Hugging Face data set.

    Its own fingerprint identifies a version on one rank only: it is random if caching is disabled
    or a mapped function cannot be hashed, and it depends on the paths of its files.
    """
    row_count = _MAX_TABLE_BYTES * data.data.num_rows // max(data.data.nbytes, 1)
    indices = _select_indices(len(data), min(max(row_count, _MAX_ITEMS), _MAX_SCALARS))
    table = data.with_format("arrow")[indices.tolist()]
    return [table[name].to_pylist() for name in sorted(table.column_names)]


@functools.lru_cache(256)
def _select_indices(length: int, count: int) -> NDArray[np.int64]:
    """Returns all indices below `length`, or `count` of them that are equal on all ranks."""
    if length <= count:
        return np.arange(length)
    return ((_WEIGHTS[:count] + 1) / 2 * length).astype(np.int64)
