"""Pickles a view of a tensor, such as one row, without the rest of its storage."""

import operator
import sys
from typing import Any

lazy import torch

from . import pickling
from .transfers import use_reducer


def dump_compactly(value: object) -> bytes:
    """Like `pickling.dumps`, but views in `value` no longer share memory when they are loaded."""
    if "torch" not in sys.modules:
        return pickling.dumps(value)
    with use_reducer(_reduce_view):
        return pickling.dumps(value)


def _reduce_view(value: Any) -> Any:
    if (
        type(value) is torch.Tensor
        and value.layout == torch.strided
        and not (value.is_nested or vars(value))
        and value.nbytes < value.untyped_storage().nbytes()
    ):
        return operator.getitem, ([value.detach().clone().requires_grad_(value.requires_grad)], 0)
    return NotImplemented
