"""Handles a transport call's `x`, which is an array or a list of arrays, and its `out`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbdist.system.interrupts import InterruptGuard

from ..base import Array
from .relay import CallSignature


def list_arrays(x: Any) -> list[Array]:
    return [x] if type(x) is np.ndarray else list(x)


def restore_structure(x: Any, arrays: list[Array]) -> Any:
    """Reverses `list_arrays`: returns a single array if `x` is one."""
    return arrays[0] if type(x) is np.ndarray else arrays


def build_signature(call: str, x: Any, is_ragged: bool = False) -> CallSignature:
    """`call` starts with the collective's name. With `is_ragged`, row counts may differ by rank."""
    arrays = list_arrays(x)
    specs = [(array.dtype.str, array.ndim, array.shape[is_ragged:]) for array in arrays]
    nbytes = sum(array.nbytes for array in arrays)
    label = f"{call} {type(x) is np.ndarray} {specs}"
    name = call.partition(" ")[0]
    # torch's object collectives cannot be told from others on uint8, but none of them reduces.
    is_reduction = name in ("allreduce", "reduce_scatter")
    may_hold_pickle = not is_reduction and any(dtype == "|u1" for dtype, *_ in specs)
    return CallSignature(name, nbytes, label, may_hold_pickle)


def concatenate_result(parts: Sequence[Array], x: Any, out: Any) -> Array:
    """Joins `parts` along axis 0: into `out` if `Transport` allows that, else into a new array."""
    if (
        type(out) is np.ndarray
        and type(x) is np.ndarray
        and out.flags.writeable
        and out.flags.c_contiguous
        and out.dtype == parts[0].dtype
        and out.size == sum(part.size for part in parts)
        and not np.may_share_memory(x, out)
    ):
        np.concatenate(parts, out=out.reshape(sum(map(len, parts)), *parts[0].shape[1:]))
        return out
    return np.ascontiguousarray(np.concatenate(parts))


def needs_float32(x: Any, op: str) -> bool:
    """Whether one host's partial result could overflow float16 although the total does not."""
    return op in ("sum", "prod") and any(array.dtype == np.float16 for array in list_arrays(x))


def reduce_in_float32(reduce: Callable[[Any, str], Any], x: Any, inplace: bool) -> Any:
    """Calls `reduce(widened_x, label_suffix)`, and converts the result to the dtypes of `x`."""
    arrays = list_arrays(x)
    widened = [a.astype(np.float32) if a.dtype == np.float16 else a for a in arrays]
    label_suffix = str([array.dtype.str for array in arrays])
    results = list_arrays(reduce(restore_structure(x, widened), label_suffix))
    with InterruptGuard(), np.errstate(over="ignore"):
        if not inplace:
            narrowed = [r.astype(a.dtype, copy=False) for a, r in zip(arrays, results, strict=True)]
            return restore_structure(x, narrowed)
        for array, result in zip(arrays, results, strict=True):
            array[...] = result
        return x
