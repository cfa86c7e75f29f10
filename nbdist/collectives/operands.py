"""Converts users' data to what transports take (NumPy arrays and GPU tensors), and back."""

import copy
import functools
import re
import sys
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, Literal, Protocol, cast

import numpy as np
lazy import torch

from nbdist.core import BFLOAT16
from nbdist.system import accelerator

from .transports.base import Array, Transport

type ValueKind = Literal["tensor", "array", "scalar", "number", "sequence", "mapping", "other"]
"""A "scalar" is NumPy's, and a "number" is Python's."""

DTYPES_BY_CODE: dict[str, np.dtype[Any]] = {
    dtype.char: dtype for dtype in [*map(np.dtype, "?bBhHiIlLqQefdFD"), BFLOAT16]
}
_SUPPORTED_DTYPES = frozenset(DTYPES_BY_CODE.values())


class UnsupportedDeviceError(TypeError):
    """A tensor is on a device that no transport supports."""


class TransportProvider(Protocol):
    """Selects the transport for a device, as a group does."""

    def get_transport(self, device: Any) -> Transport: ...


class Operand:
    """A collective's `x`, flattened into arrays.

    `x` is an array, tensor or number, or any nesting of lists, tuples and dicts of those.
    """

    def __init__(self, x: Any, inplace: bool) -> None:
        self._x = x
        self._inplace = inplace
        self._is_leaf = get_value_kind(type(x)) not in ("sequence", "mapping")
        self.leaves: list[Any] = []
        self.arrays: list[Any] = []
        """For each leaf, a NumPy array or a GPU tensor."""
        self.device: Any = None
        """The device of the first GPU tensor, if any."""
        self.requires_grad = False
        """Whether autograd must record the collective."""
        self.output: Operand | None = None
        """The preferred destination of the result."""
        self._tensors: list[Any] = []
        structure = (
            self._add_leaf(x) if self._is_leaf else map_leaves(x, self._add_leaf, _get_children)
        )
        # A transport itself distinguishes a single array from a flat list.
        is_flat = self._is_leaf or structure == [None] * len(structure)
        self.label = "" if is_flat else repr(structure)

    def call_transport(
        self, group: TransportProvider, method: str, *options: object, label: str = ""
    ) -> Any:
        """Passes the arrays to their transport's `method`. The result is structured like `x`."""
        data = self.arrays[0] if self._is_leaf else self.arrays
        transport = group.get_transport(self.device)
        outputs = self.output.arrays if self.output else []
        results = getattr(transport, method)(data, *options, self.label + label, *outputs)
        if self._inplace:
            return self._mark_modified()
        if self.output and results is outputs[0]:
            return self.output._mark_modified()
        if self._is_leaf:
            return wrap_array(results, get_value_kind(type(self._x)))
        arrays = iter(results)
        return map_leaves(
            self._x, lambda leaf: wrap_array(next(arrays), get_value_kind(type(leaf)))
        )

    def _mark_modified(self) -> Any:
        if self._tensors:  # otherwise autograd would not detect the modification
            torch.autograd.graph.increment_version(self._tensors)
        return self._x

    def _add_leaf(self, leaf: Any) -> Any:
        kind = get_value_kind(type(leaf))
        if kind == "tensor":
            self._tensors.append(leaf)
            self.arrays.append(array := unwrap_tensor(leaf, self._inplace))
            self.device = self.device or get_device(array)
            if leaf.requires_grad and not self._inplace:
                self.requires_grad = torch.is_grad_enabled()
        else:
            self.arrays.append(_convert_to_array(leaf, kind, self._inplace))
        self.leaves.append(leaf)


def _classify_type(cls: type) -> ValueKind:
    kinds: list[tuple[Any, ValueKind]] = [
        (getattr(sys.modules.get("torch"), "Tensor", ()), "tensor"),
        (np.ma.MaskedArray, "other"),  # its mask would be lost
        (np.ndarray, "array"),
        (np.number | np.bool_, "scalar"),
        (int | float | complex, "number"),
        (list | tuple, "sequence"),
        (Mapping, "mapping"),
    ]
    return next((kind for bases, kind in kinds if issubclass(cls, bases)), "other")


get_value_kind: Callable[[Any], ValueKind] = functools.lru_cache(256)(_classify_type)


def _rebuild_container(container: Any, children: Any) -> Any:
    if isinstance(container, dict):
        rebuilt = copy.copy(container)  # keeps the type, the order, and a state_dict's metadata
        for key, child in children.items():
            rebuilt[key] = child
        return rebuilt
    if isinstance(container, Mapping):
        items = {key: children[key] for key in container}
        is_frozen = isinstance(container, (frozendict, MappingProxyType))
        return cast(Any, type(container))(items) if is_frozen else items
    return getattr(container, "_make", type(container))(children)


def _get_children(_container: Any, children: Any) -> Any:
    return children


def map_leaves(
    x: Any,
    map_leaf: Callable[[Any], Any],
    build_container: Callable[[Any, Any], Any] = _rebuild_container,
) -> Any:
    """Returns `x` with each leaf replaced. Leaves are visited in the same order on every rank."""
    kind = get_value_kind(type(x))
    if kind == "sequence":
        return build_container(x, [map_leaves(child, map_leaf, build_container) for child in x])
    if kind == "mapping":
        keys = sorted(x, key=repr)  # the insertion order may differ by rank
        return build_container(x, {k: map_leaves(x[k], map_leaf, build_container) for k in keys})
    return map_leaf(x)


def wrap_array(array: Any, kind: ValueKind) -> Any:
    """Converts a transport's result to the `kind` of value that the user passed."""
    if kind == "tensor":
        if type(array) is not np.ndarray:
            return array
        if array.dtype.names:
            return torch.from_numpy(array.view(np.uint16)).view(torch.bfloat16)
        return torch.from_numpy(array)
    if kind == "array" or array.ndim:  # allgather stacks numbers into an array
        return array
    return array[()] if kind == "scalar" else array.item()


def require_rows(operand: Operand) -> Operand:
    if any(array.ndim == 0 for array in operand.arrays):
        raise ValueError("x must have ndim >= 1, got shape (); pass an array with rows to split")
    return operand


def describe_operand(x: Any) -> str:
    """Formats the types, shapes and devices in `x` for an error message."""
    return str(map_leaves(x, _describe_leaf, _get_children)).replace("'", "")


def describe_without_device_index(x: Any) -> str:
    """Like `describe_operand`, but equal on ranks that differ only in their GPU's index."""
    return re.sub(r"( on \w+):\d+", r"\1", describe_operand(x))


def format_dtype(dtype: object) -> str:
    """Returns the same name for a NumPy dtype and its torch equivalent."""
    return str(dtype).removeprefix("torch.")


def _describe_leaf(leaf: Any) -> str:
    kind = get_value_kind(type(leaf))
    if kind not in ("array", "tensor"):
        return type(leaf).__name__
    device = f" on {leaf.device}" if kind == "tensor" else ""
    return f"{format_dtype(leaf.dtype)}{list(leaf.shape)}{device}"


def _convert_to_array(leaf: Any, kind: ValueKind, inplace: bool) -> Array:
    if kind == "other":
        raise TypeError(
            f"expected an array, a tensor, a number, or a list, tuple or dict of those, not "
            f"{type(leaf).__name__}; broadcast_object and allgather_object take any object"
        )
    if inplace and kind != "array":
        raise TypeError("a number cannot be modified in place; pass inplace=False")
    array = np.asarray(leaf, np.int64 if type(leaf) is int else None)
    if array.dtype not in _SUPPORTED_DTYPES:
        raise TypeError(f"dtype {array.dtype} is not supported; convert it with astype()")
    if inplace and not array.flags.writeable:
        raise ValueError("a read-only array cannot be modified in place; pass inplace=False")
    return array


def unwrap_tensor(tensor: Any, inplace: bool) -> Any:
    """Returns a tensor's memory as a transport takes it: a NumPy view, or a plain GPU tensor."""
    if tensor.is_cpu or not accelerator.is_on_device(tensor):
        return view_as_array(tensor, inplace)
    if tensor.layout is not torch.strided or type(data := tensor.data) is not torch.Tensor:
        raise TypeError(
            f"expected a plain, dense tensor, not {type(tensor).__name__} of {tensor.layout}"
        )
    accelerator.run_backward_on_calling_thread()
    return data


def get_device(array: Any) -> Any:
    """Returns the device of a tensor, or None for a NumPy array."""
    return None if type(array) is np.ndarray else array.device


def copy_to_host(array: Any) -> Array:
    """Copies a GPU tensor to a NumPy array. A NumPy array is returned as it is."""
    return array if type(array) is np.ndarray else view_as_array(array.cpu(), inplace=False)


def get_dtype_kind(dtype: Any) -> str:
    """Returns NumPy's `dtype.kind` for a NumPy or torch dtype."""
    if isinstance(dtype, np.dtype):
        return dtype.kind
    if dtype.is_floating_point or dtype.is_complex:
        return "c" if dtype.is_complex else "f"
    return "i" if dtype.is_signed else "b" if format_dtype(dtype) == "bool" else "u"


def view_as_array(tensor: Any, inplace: bool) -> Array:
    if not tensor.is_cpu:
        raise UnsupportedDeviceError(f"expected a CPU or GPU tensor, not one on {tensor.device}")
    is_bfloat16 = tensor.dtype is torch.bfloat16
    data = tensor.detach() if tensor.requires_grad else tensor
    # `force` copies a lazily conjugated tensor, so an in-place result would not reach it.
    array: Array = (data.view(torch.uint16) if is_bfloat16 else data).numpy(force=not inplace)
    return array.view(BFLOAT16) if is_bfloat16 else array
