"""Saves growing runs on a thread of its own, so that a slow or full disk never blocks a cell."""

import threading
import weakref
from collections.abc import Callable
from pathlib import Path

from .context import context
from .notices import post_notice
from .pending import flush_pending_points
from .run import Run
from .store import DirectoryWriter, RunFile, get_run_path
from .system_series import sample_process

FLUSH_TIMEOUT_SECONDS = 3
EXIT_FLUSH_TIMEOUT_SECONDS = 60
_SAVE_INTERVAL_SECONDS = 0.7  # with the duration of a save, a killed process loses under a second


class RunSaver:
    """Writes runs to the store periodically. Its thread runs only while a run is unsaved."""

    def __init__(self) -> None:
        self.on_run_changed: Callable[[Run], None] | None = None
        self._unsaved_runs: dict[Run, object] = {}
        """Runs that may still grow, or whose save failed, with a token that each change renews."""
        self._files: weakref.WeakKeyDictionary[Run, RunFile] = weakref.WeakKeyDictionary()
        self._failed_directories: set[Path] = set()
        self._condition = threading.Condition()
        self._save_lock = threading.Lock()
        self._requested_flush = self._completed_flush = 0
        self._is_running = False

    def list_unsaved_runs(self) -> list[Run]:
        return list(self._unsaved_runs)

    def get_path(self, run: Run) -> Path:
        return file.path if (file := self._files.get(run)) else get_run_path(run.id)

    def find_run_path(self, run_id: str) -> Path | None:
        with self._condition:
            return next((f.path for run, f in list(self._files.items()) if run.id == run_id), None)

    def track_run(self, run: Run, path: Path | None = None) -> None:
        """Saves `run` until it has ended, to `path` or else to the current store."""
        with self._condition:
            if is_new := run not in self._files:
                self._files[run] = RunFile(path or get_run_path(run.id))
            self._unsaved_runs[run] = object()
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run_loop, name="nbdist saver", daemon=True).start()
        if is_new:
            run.files.set_writer(DirectoryWriter(self.get_path(run).with_suffix("")))
        if on_run_changed := self.on_run_changed:
            on_run_changed(run)

    def release_run(self, run: Run) -> Path:
        """Stops saving `run`, so that another process may. Returns the path of its file."""
        with self._save_lock, self._condition:
            self._unsaved_runs.pop(run, None)
            return file.path if (file := self._files.pop(run, None)) else get_run_path(run.id)

    def is_run_deleted(self, run: Run) -> bool:
        return run.status != "running" and run in self._files and self._files[run].is_deleted()

    def flush_runs(self, timeout: float) -> None:
        """Saves at once, and waits at most `timeout` seconds for that."""
        with self._condition:
            if self._unsaved_runs:
                flush_id = self._requested_flush = self._requested_flush + 1
                self._condition.notify_all()
                self._condition.wait_for(lambda: self._completed_flush >= flush_id, timeout)

    def _run_loop(self) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(
                    lambda: self._requested_flush > self._completed_flush, _SAVE_INTERVAL_SECONDS
                )
                flush_id = self._requested_flush
            for run in self.list_unsaved_runs():
                with self._save_lock:
                    if run in self._unsaved_runs:  # or it has been released
                        self._save_run(run)
            with self._condition:
                self._completed_flush = flush_id if self._unsaved_runs else self._requested_flush
                self._condition.notify_all()
                if not self._unsaved_runs:
                    self._is_running = False
                    return

    def _save_run(self, run: Run) -> None:
        token, file = self._unsaved_runs[run], self._files[run]
        has_ended = run.status != "running"
        try:
            flush_pending_points(wait=False)
            # A run with activity has samples of a cluster's rank 0.
            if run is context.logged_run and not (has_ended or run.activity):
                sample_process(run, 0)
            try:
                run.files.save_queue()
            finally:  # the points may fit where the files do not
                file.save_run(run)
        except Exception as error:  # whatever it is, other runs must still be saved
            if (path := get_run_path(run.id)) != file.path:  # the user has chosen another store
                self._files[run] = RunFile(path)
                run.files.set_writer(DirectoryWriter(path.with_suffix("")))
                self._save_run(run)
            elif file.path.parent not in self._failed_directories:
                self._failed_directories.add(file.path.parent)
                post_notice(
                    f"nbdist cannot save runs ({error}). It keeps them in memory and tries again. "
                    "NBDIST_HOME sets another directory."
                )
            return
        with self._condition:
            if has_ended and self._unsaved_runs[run] is token:
                del self._unsaved_runs[run]
