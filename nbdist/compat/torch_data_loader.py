"""Patches `DataLoader` to replace persistent workers that an interrupt has left unusable.

A loader keeps those workers in its private `_iterator` for ever. An interrupt while that reads a
queue leaves half a message in it, and a SIGINT for the process group makes the workers exit. Every
later epoch would then hang or fail.
"""

import functools
from collections.abc import Callable
from typing import Any

from nbdist.errors import TrialPruned
from nbdist.system.import_hook import call_after_import


def recover_persistent_workers() -> None:
    """Patches torch when it is imported."""
    call_after_import("torch.utils.data.dataloader", _patch_module)


def detach_persistent_workers(loader: Any) -> None:
    """Makes the next pass start new workers. The old ones exit when nothing refers to them."""
    loader._iterator = None


def _patch_module(module: Any) -> None:
    iterator_class = module._MultiProcessingDataLoaderIter
    original_iter = module.DataLoader.__iter__

    @functools.wraps(original_iter)
    def create_iterator(loader: Any) -> Any:
        iterator = getattr(loader, "_iterator", None)
        if isinstance(iterator, iterator_class) and not _is_usable(iterator):
            loader._iterator = None
            iterator._shutdown_workers()
        return original_iter(loader)

    module.DataLoader.__iter__ = create_iterator
    iterator_class._reset = _record_failure(iterator_class._reset, BaseException)
    # Its other exceptions are the data set's, which leave the queues intact.
    iterator_class._next_data = _record_failure(
        iterator_class._next_data, KeyboardInterrupt, TrialPruned
    )


def _record_failure(method: Callable[..., Any], *error_types: type[BaseException]) -> Any:
    @functools.wraps(method)
    def call_method(iterator: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(iterator, *args, **kwargs)
        except error_types:
            iterator._nbdist_has_failed = True
            raise

    return call_method


def _is_usable(iterator: Any) -> bool:
    has_failed = hasattr(iterator, "_nbdist_has_failed")
    return not has_failed and all(worker.is_alive() for worker in iterator._workers)
