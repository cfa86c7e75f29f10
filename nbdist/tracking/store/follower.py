"""Keeps the runs of a store up to date while other processes write them."""

import os
import threading
from contextlib import suppress
from pathlib import Path

from nbdist.errors import NbdistError

from ..run import Run
from ..series import SERIES_KINDS
from .directories import get_run_path, get_runs_directory, list_run_ids
from .reader import load_run, suspend_garbage_collection
from .stored_points import StoredPoints

_COMPARED_FIELDS = (
    "name",
    "traceback",
    "result_size",
    "status",
    "source",
    "world_size",
    "logger_keys",
    "activity",
    "restarts",
    "artifacts",
    "resume_time",
    "writer_process",
)


class RunFollower:
    """Reads one run's file again when it changes, and updates the same `Run`."""

    def __init__(self, path: Path) -> None:
        self.run: Run | None = None
        self._path = path
        self._file_version: tuple[int, int, int] | None = None

    def update_run(self) -> bool:
        """Returns whether the run has changed. Raises `NbdistError` as `load_run` does."""
        try:
            status = os.stat(self._path)
        except OSError as error:
            raise NbdistError(f"{self._path}: {error.strerror}") from error
        version = status.st_ino, status.st_size, status.st_mtime_ns
        # A killed writer leaves its file unchanged, and so may a save within the clock's tick.
        if version == self._file_version and not (self.run and self.run.status == "running"):
            return False
        self._file_version, newer = version, load_run(self._path)
        if self.run:
            return _adopt_changes(self.run, newer)
        self.run = newer
        return True


class StoreFollower:
    """Follows every run of the current store. Any thread may call it.

    Attributes:
        revision: Increases whenever a run has appeared, changed or disappeared.
        run_revisions: By id, the `revision` at which each run last changed.
    """

    def __init__(self) -> None:
        self.revision = 0
        self.run_revisions: dict[str, int] = {}
        self._directory: Path | None = None
        self._followers: dict[str, RunFollower] = {}
        self._lock = threading.Lock()

    def read_runs(self) -> list[Run]:
        """Returns the readable runs, oldest first. A run stays the same object while it grows."""
        with self._lock, suspend_garbage_collection():
            directory = get_runs_directory()
            known = self._followers if directory == self._directory else {}
            followers = {
                run_id: known.get(run_id) or RunFollower(get_run_path(run_id, directory))
                for run_id in list_run_ids()
            }
            revisions = {i: n for i, n in self.run_revisions.items() if i in followers}
            for run_id, follower in followers.items():
                with suppress(NbdistError):  # it is damaged, or has just been deleted
                    if follower.update_run():
                        revisions[run_id] = self.revision + 1
            self.revision += revisions != self.run_revisions
            self._directory, self._followers, self.run_revisions = directory, followers, revisions
            return [follower.run for follower in followers.values() if follower.run]


def _adopt_changes(run: Run, newer: Run) -> bool:
    fields = {name: getattr(newer, name) for name in _COMPARED_FIELDS}
    has_changed = any(getattr(run, name) != value for name, value in fields.items())
    run.restarts = newer.restarts  # first, so that no point precedes its restart
    for kind in SERIES_KINDS:
        table, newer_table = run.get_series_table(kind), newer.get_series_table(kind)
        assert isinstance(table, StoredPoints)
        assert isinstance(newer_table, StoredPoints)
        has_changed |= table.adopt_series(newer_table)
    if repr(run.params) != repr(newer.params):  # in which NaN equals NaN
        run.params, has_changed = newer.params, True
    vars(run).update(fields)  # last, so that an ended run has all its points
    return has_changed
