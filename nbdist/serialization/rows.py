"""Splits, joins and reorders arrays, tensors, lists and DataFrames along their first axis."""

import sys
from collections.abc import Iterator
from itertools import chain
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
lazy import pandas
lazy import torch

type _Kind = Literal["array", "tensor", "list", "DataFrame", "Series"]


def count_rows(value: Any, name: str) -> int:
    """Raises `TypeError`, which mentions `name`, unless this module handles `value`."""
    if not _get_kind(value):
        raise TypeError(
            f"{name} must be an array, a tensor, a list or a DataFrame, got {type(value).__name__}"
        )
    if getattr(value, "ndim", 1) == 0:
        raise TypeError(f"{name} must have ndim >= 1, got shape ()")
    return len(value)


def select_rows(value: Any, indices: slice | NDArray[np.intp]) -> Any:
    """The result is pickled without the other rows."""
    match _get_kind(value):
        case "list" if isinstance(indices, slice):
            return list(value[indices])
        case "list":
            return [value[index] for index in indices.tolist()]  # type: ignore[union-attr]
        case "tensor" if value.is_sparse:  # which has no views
            rows = torch.arange(len(value), device=value.device)[indices]
            return value.detach().index_select(0, rows)
        case "tensor":  # a view would be pickled with its whole storage
            return value.detach()[indices].clone().requires_grad_(value.requires_grad)
        case "array":
            return value[indices]
        case _:
            return value.iloc[indices]


def split_rows(value: Any, part_count: int) -> Iterator[Any]:
    """Yields consecutive parts. The first `len(value) % part_count` have one more row."""
    size, remainder = divmod(len(value), part_count)
    for index in range(part_count):
        start = index * size + min(index, remainder)
        yield select_rows(value, slice(start, start + size + (index < remainder)))


def has_default_labels(value: Any) -> bool:
    """Whether `value` is a DataFrame or Series whose index only counts its rows."""
    is_labelled = _get_kind(value) in ("DataFrame", "Series")
    return is_labelled and value.index.equals(pandas.RangeIndex(len(value)))


def concatenate_rows(parts_by_rank: dict[int, Any], name: str) -> Any:
    """Joins the parts in order. Empty ones are ignored, whatever their type and shape.

    Raises:
        TypeError: The parts differ in type, or in the shape or the columns of a row.
    """
    parts = {
        rank: part
        for rank, part in parts_by_rank.items()
        if count_rows(part, f"{name} on rank {rank}")
    } or dict(list(parts_by_rank.items())[:1])
    (first_rank, first), *others = parts.items()
    for rank, part in others:
        if _describe_rows(part) != _describe_rows(first):
            raise TypeError(
                f"{name} cannot be joined, since it has {_describe_rows(first)} on rank "
                f"{first_rank}, but {_describe_rows(part)} on rank {rank}"
            )
    match _get_kind(first):
        case "list":
            return list(chain(*parts.values()))
        case "tensor":
            return torch.cat(list(parts.values()))
        case "array":  # np.concatenate would drop a mask
            is_masked = any(map(np.ma.isMaskedArray, parts.values()))
            return (np.ma if is_masked else np).concatenate(list(parts.values()))
        case _:
            return pandas.concat(parts.values())


def _get_kind(value: Any) -> _Kind | None:
    if isinstance(value, list | tuple | range):
        return "list"
    if isinstance(value, np.ndarray):
        return "array"
    if "torch" in sys.modules and isinstance(value, torch.Tensor):
        return "tensor"
    if "pandas" in sys.modules and isinstance(value, pandas.DataFrame | pandas.Series):
        return "DataFrame" if isinstance(value, pandas.DataFrame) else "Series"
    return None


def _describe_rows(value: Any) -> str:
    match kind := _get_kind(value):
        case "array" | "tensor":
            return f"{kind} rows of shape {tuple(value.shape[1:])}"
        case "DataFrame":
            return f"a DataFrame with the columns {sorted(map(str, value.columns))}"
        case _:
            return f"a {kind}"
