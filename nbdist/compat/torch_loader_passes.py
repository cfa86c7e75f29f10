"""Finds the end of a `DataLoader`'s pass, for which torch has no hook.

A sampler cannot tell it, because the loader reads its indices before their batches are consumed.
"""

import functools
import traceback
from collections.abc import Callable
from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter

_CALLBACKS_ATTRIBUTE = "_nbdist_end_pass"


def call_after_pass(iterator: Any, key: str, callback: Callable[[], object]) -> None:
    """Calls `callback()` once `iterator` is exhausted. It replaces an earlier one with `key`."""
    _patch_iterator()
    vars(iterator).setdefault(_CALLBACKS_ATTRIBUTE, {})[key] = callback


def call_after_enclosing_pass(callback: Callable[[], object]) -> bool:
    """If a loader's iterator is among the callers, calls `callback()` once it is exhausted.

    Returns whether there is one. The stack reveals it through any wrappers of the sampler.
    """
    for frame, _ in traceback.walk_stack(None):
        if issubclass(type(iterator := frame.f_locals.get("self")), _BaseDataLoaderIter):
            call_after_pass(iterator, __name__, callback)
            return True
    return False


@functools.cache
def _patch_iterator() -> None:
    original_next = _BaseDataLoaderIter.__next__

    @functools.wraps(original_next)
    def get_next_batch(self: Any) -> Any:
        try:
            return original_next(self)
        except StopIteration:
            for callback in vars(self).pop(_CALLBACKS_ATTRIBUTE, {}).values():
                callback()
            raise

    _BaseDataLoaderIter.__next__ = get_next_batch  # type: ignore[method-assign]
