"""Tensor operations that several of Horovod's collectives share."""

import reprlib
from collections.abc import Sequence
from typing import cast

from torch import Tensor

from nbdist.collectives.operands import unwrap_tensor


def require_tensors[T: Sequence[Tensor]](tensors: T) -> T:
    """Returns `tensors`, or raises a `TypeError` for an item of another type."""
    for item in cast("Sequence[object]", tensors):
        if not isinstance(item, Tensor):
            hint = ", such as the .grad of an unused parameter; pass zeros" * (item is None)
            raise TypeError(f"expected a tensor, got {reprlib.repr(item)}{hint}")
    return tensors


def clone_tensors(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns detached copies.

    An out-of-place asynchronous call needs them, because its caller may modify the originals.
    """
    return [(t.detach() if t.requires_grad else t).clone() for t in require_tensors(tensors)]


def scale_in_place(tensors: Sequence[Tensor], factor: float, divisor: int = 1) -> None:
    """Multiplies by `factor`, then divides by `divisor`. Integers are truncated toward zero."""
    if factor == 1 and divisor == 1:
        return
    for tensor in map(Tensor.detach, tensors):
        if factor != 1:
            is_integer = not (tensor.is_floating_point() or tensor.is_complex())
            tensor.copy_((tensor.double() if is_integer else tensor) * factor)
        if divisor != 1:
            tensor.div_(divisor, rounding_mode=None if tensor.is_floating_point() else "trunc")


def validate_rows(tensors: Sequence[Tensor]) -> str:
    """Checks that `tensors` can be split or concatenated along axis 0.

    Returns a description without the row counts, which may differ between ranks.
    """
    if any(tensor.dim() == 0 for tensor in tensors):
        raise ValueError("tensor must have ndim >= 1, got a scalar; use tensor.reshape(1)")
    for tensor in tensors:
        unwrap_tensor(tensor, inplace=False)  # raises if no transport supports it
    return ", ".join(
        f"rows of {tensor.dtype}{list(tensor.shape[1:])} on {tensor.device.type}"
        for tensor in tensors
    )
