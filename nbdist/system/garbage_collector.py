"""Keeps the garbage collector from scanning the long-lived objects that a large import creates."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def pause_collection() -> Iterator[None]:
    """Disables collections for the block, and then moves all objects to the oldest generation."""
    if not gc.isenabled():
        yield
        return
    gc.collect(1)  # so that earlier garbage is not moved
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # unfreezing would also undo another caller's freeze
            gc.freeze()
            gc.unfreeze()
        gc.enable()
