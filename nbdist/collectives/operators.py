"""Which reduction operators apply to which dtypes, and the dtypes of their results."""

from typing import Any

import numpy as np
lazy import torch

from .operands import Operand, format_dtype, get_device, get_dtype_kind

OPERATORS = ("sum", "mean", "min", "max", "prod")


def create_reduction_operand(x: Any, op: str, inplace: bool, rank_count: int) -> Operand:
    """Converts the arrays of `x` to the dtypes of the results. Raises if `op` does not apply."""
    if op not in OPERATORS:
        raise ValueError(f"op must be one of {', '.join(map(repr, OPERATORS))}, not {op!r}")
    operand = Operand(x, bool(inplace))
    for index, array in enumerate(operand.arrays):
        if (kind := get_dtype_kind(array.dtype)) == "f":
            continue
        if device := get_device(array):
            require_gpu_reducible_dtype(array.dtype)
        if kind == "c" and op in ("min", "max"):
            raise TypeError(f"complex numbers have no {op}")
        if type(leaf := operand.leaves[index]) is int:
            _check_int64_overflow(leaf, op, rank_count)
        if (op == "mean" and kind in "biu") or (op == "sum" and kind == "b"):
            result_dtype = np.dtype(np.float64 if op == "mean" else np.int64)
            if inplace:
                raise TypeError(
                    f"the {op} of {format_dtype(array.dtype)} is {result_dtype}, so it cannot be "
                    "in place; pass inplace=False"
                )
            operand.arrays[index] = (
                array.to(getattr(torch, result_dtype.name))
                if device
                else array.astype(result_dtype)
            )
            operand.label += f" {index}:{array.dtype}"
    return operand


def require_gpu_reducible_dtype(dtype: Any) -> None:
    """Raises if torch cannot reduce `dtype` on a GPU."""
    if get_dtype_kind(dtype) == "u" and dtype.itemsize > 1:
        raise TypeError(f"torch has no arithmetic for {format_dtype(dtype)} on a GPU; use int64")


def _check_int64_overflow(value: int, op: str, rank_count: int) -> None:
    """Arrays wrap around as in NumPy, but users do not expect that of a Python integer."""
    magnitude = abs(value)
    bound = magnitude**rank_count if op == "prod" else magnitude * rank_count if op == "sum" else 0
    if bound >= 2**63:
        raise OverflowError(
            f"the {op} of integers as large as {value} may not fit 64 bits; "
            "pass a float, or use allgather_object"
        )
