"""Converts between lists of arrays and the single byte array that is a message's body."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..base import Array

type ArraySpec = tuple[np.dtype[Any], tuple[int, ...]]
"""A dtype and a shape."""


def pack_arrays(arrays: Sequence[Array]) -> Array:
    """Concatenates the arrays' bytes. A single contiguous array is not copied."""
    parts = [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in arrays]
    return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, np.uint8), *parts])


def unpack_arrays(data: Array, specs: Sequence[ArraySpec]) -> list[Array]:
    """Returns views of `data`, which may be unaligned."""
    arrays, offset = [], 0
    for dtype, shape in specs:
        arrays.append(np.ndarray(shape, dtype, data, offset))
        offset += math.prod(shape) * dtype.itemsize
    return arrays


def get_array_specs(arrays: Sequence[Array]) -> list[ArraySpec]:
    return [(array.dtype, array.shape) for array in arrays]


def pack_ragged_arrays(arrays: Sequence[Array]) -> Array:
    """Prefixes the arrays with their row counts, for a receiver that knows only `shape[1:]`."""
    return pack_arrays([np.array([len(array) for array in arrays], np.int64), *arrays])


def unpack_ragged_arrays(data: Array, templates: Sequence[Array]) -> list[Array]:
    """Reverses `pack_ragged_arrays`. `templates` supply each array's dtype and `shape[1:]`."""
    row_counts = np.ndarray(len(templates), np.int64, data).tolist()
    specs = [
        (template.dtype, (row_count, *template.shape[1:]))
        for template, row_count in zip(templates, row_counts, strict=True)
    ]
    return unpack_arrays(data[8 * len(templates) :], specs)


def unpack_byte_arrays(data: Array, count: int) -> list[Array]:
    """Reverses `pack_ragged_arrays` for `count` byte arrays."""
    return unpack_ragged_arrays(data, [np.empty(0, np.uint8)] * count)
