"""Finds the store that holds a run's file, whichever process writes it."""

import socket
from collections.abc import Callable
from pathlib import Path

from .context import context
from .deltas import RunCursor
from .registry import registry
from .run import Run, StoreLocation
from .store import get_runs_directory


def locate_store(run_id: str | None = None) -> StoreLocation:
    """A run stays where it was first saved. For any other, a cluster's rank uses the kernel's."""
    path = registry.saver.find_run_path(run_id) if run_id else None
    if run_id and not path:
        for run in registry.runs.get(run_id), context.default_run:
            if run and run.store_location:
                return run.store_location
    return StoreLocation(socket.gethostname(), str(path.parent if path else get_runs_directory()))


def create_forwarding_cursor(run: Run, deliver_deltas: Callable[[], None]) -> RunCursor:
    """A rank's cursor. `deliver_deltas` sends its next delta, and waits until that has arrived."""
    directory = Path(locate_store(run.id).directory, run.id)
    run.files.set_forwarding(directory, lambda: None if context.is_fork else deliver_deltas())
    return RunCursor(run, takes_files=True, is_partial=True)
