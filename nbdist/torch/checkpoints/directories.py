"""A run's checkpoints on disk: `<id>/checkpoints/<n>/`, each completed by a rename."""

import itertools
import os
import shutil
import socket
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from nbdist.errors import NbdistError
from nbdist.tracking import Run, store
from nbdist.tracking.context import context
from nbdist.tracking.locations import locate_store
from nbdist.tracking.registry import registry

KEPT_CHECKPOINT_COUNT = 3
SHARED_STORE_ADVICE = "Set NBDIST_HOME to a directory on a file system that all hosts share."
_PARTIAL_PREFIX = ".partial-"
_RUN_FILE_TIMEOUT_SECONDS = 15


def create_partial_directory(run: Run) -> Path:
    """Returns a new private directory for the ranks to write to."""
    location = run.store_location = locate_store(run.id)
    runs_directory = Path(location.directory)
    parent = runs_directory / run.id / "checkpoints"
    if not parent.exists():
        store.create_directory(runs_directory)
        if location.host != socket.gethostname():
            _wait_for_run_file(runs_directory, run, location.host)
        for directory in parent.parent, parent:
            directory.mkdir(mode=0o700, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=_PARTIAL_PREFIX, dir=parent))


def remove_other_partial_directories(partial: Path) -> None:
    """They remain of processes that were killed while they wrote or pruned."""
    for directory in set(partial.parent.glob(f"{_PARTIAL_PREFIX}*")) - {partial}:
        shutil.rmtree(directory, ignore_errors=True)


def count_finished_ranks(partial: Path) -> int:
    """Counts this rank as finished. `mkdir` is atomic on NFS too, where a listing may be stale."""
    counts = itertools.count(1)
    while True:
        with suppress(FileExistsError):
            (partial / f"finished-{(count := next(counts))}").mkdir()
            return count


def commit_directory(partial: Path) -> None:
    """Makes `partial` the newest checkpoint, and only then removes the oldest."""
    for path in list(partial.iterdir()):
        if path.is_dir():
            path.rmdir()
        else:
            with suppress(PermissionError):  # the file system has no permissions
                path.chmod(0o600)
    numbers = _list_numbers(parent := partial.parent)
    _sync_directory(partial)
    partial.rename(parent / str(max(numbers, default=0) + 1))
    _sync_directory(parent)
    for number in numbers[: 1 - KEPT_CHECKPOINT_COUNT]:
        removed = (parent / str(number)).rename(parent / f"{_PARTIAL_PREFIX}{number}")
        shutil.rmtree(removed, ignore_errors=True)


def find_newest_checkpoint(run: Run | str | None) -> Path | None:
    """`run` defaults to the current one."""
    if not isinstance(run, Run | str | None):
        raise TypeError(
            f"run must be a Run or its id, got {type(run).__name__}. "
            "Pass other objects by name, as in load_checkpoint(model=model)."
        )
    if (source := run if run is not None else context.current_run) is None:
        return None
    run_id = source.id if isinstance(source, Run) else source.strip()
    runs_directory = Path(locate_store(run_id).directory)
    parent = runs_directory / run_id / "checkpoints"
    if numbers := _list_numbers(parent):
        return parent / str(numbers[-1])
    if (
        run is None
        or run_id in registry.runs
        or store.get_run_path(run_id, runs_directory).exists()
    ):
        return None
    raise NbdistError(
        f"there is no run with the id {run_id!r} in {runs_directory}. "
        "Pass a Run or its id, from nbdist.runs()."
    )


def _list_numbers(parent: Path) -> list[int]:
    names = os.listdir(parent) if parent.exists() else []
    return sorted(int(name) for name in names if name.isdecimal())


def _sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _wait_for_run_file(runs_directory: Path, run: Run, writer_host: str) -> None:
    """On another host than the kernel's, the run's file appears only in a shared directory."""
    deadline = time.monotonic() + _RUN_FILE_TIMEOUT_SECONDS
    while store.get_run_path(run.id, runs_directory).name not in os.listdir(runs_directory):
        if time.monotonic() > deadline:
            raise NbdistError(
                f"host {socket.gethostname()} does not share {runs_directory} with host "
                f"{writer_host}, which saves the run. {SHARED_STORE_ADVICE}"
            )
        time.sleep(0.05)
