"""The runs that are in this process's memory, and their outputs: the store and external loggers."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol

from .loggers import LoggerWriter, WriterState, loggers
from .run import LoggerCall, Run
from .saver import RunSaver

_MAX_CLOSED_WRITER_COUNT = 8


class RunMirrors(Protocol):
    """The copies of the runs that a detached cluster writes. `detached.client` implements it."""

    def list_unsaved_runs(self) -> list[Run]: ...

    def flush_changes(self, timeout: float) -> None: ...

    def leave_open_run_to_job(self) -> None: ...

    def forget_run(self, run_id: str) -> None: ...


class RunRegistry:
    """An index of runs by id. It holds them weakly, so an ended and saved run can be collected."""

    def __init__(self) -> None:
        self.runs: weakref.WeakValueDictionary[str, Run] = weakref.WeakValueDictionary()
        self.newest_run: Run | None = None
        self.saver = RunSaver()
        self.mirrors: set[RunMirrors] = set()
        self.call_handlers: dict[str, Callable[[LoggerCall], None]] = {}
        """By key, for the external experiments that the user has created here and pushed."""
        self.lock = threading.RLock()
        """Orders the deltas that arrive on other threads against the start and end of runs."""
        self._writers: dict[Run, list[LoggerWriter]] = {}
        self._closed_writers: deque[LoggerWriter] = deque()
        """Of the latest runs that have ended without a flush."""

    def add_run(self, run: Run) -> None:
        self.runs[run.id] = self.newest_run = run

    def start_logger_writers(self, run: Run) -> None:
        """A resumed run's loggers already have what it holds now."""
        with self.lock:
            self.complete_logger_writers(run)
            self._writers.pop(run, None)
            names = run.logger_options
            if names and run.resume_time:
                offsets = {i: len(run.get_raw_points(*i)) for i in run.list_series_ids()}
                state = WriterState(offsets, len(run.artifacts))
                self._writers[run] = [loggers[name].resume_writer(run, state) for name in names]
            elif names:
                self._writers[run] = [loggers[name].create_writer(run) for name in names]

    def forget_run(self, run_id: str) -> None:
        """Drops an ended run that is being deleted, or resumed from its file."""
        with self.lock:
            run = self.runs.pop(run_id, None)
            if self.newest_run and self.newest_run.id == run_id:
                self.newest_run = None
        if run:
            self.saver.release_run(run)

    def forget_deleted_run(self) -> str | None:
        """Drops `newest_run` if another process has deleted it, and then returns its id."""
        if (run := self.newest_run) and self.saver.is_run_deleted(run):
            self.forget_run(run.id)
            return run.id
        return None

    def release_run(self, run: Run) -> tuple[Path, dict[str, WriterState]]:
        """Stops writing the open `run`, and returns what its next writer gives `acquire_run`."""
        with self.lock:
            writers = dict(zip(run.logger_options, self._writers.pop(run, ()), strict=False))
        states = {name: writer.suspend_upload() for name, writer in writers.items()}
        return self.saver.release_run(run), states

    def acquire_run(self, run: Run, path: Path, states: Mapping[str, WriterState]) -> None:
        with self.lock:
            self.runs[run.id] = run
            if states:
                self._writers[run] = [loggers[n].resume_writer(run, s) for n, s in states.items()]
        self.saver.track_run(run, path)

    def complete_logger_writers(self, run: Run) -> None:
        for writer in self._writers.get(run, ()):
            writer.mark_complete()

    def close_logger_writers(self, run: Run) -> None:
        """Waits only for earlier runs' writers, and only so that their queue stays short."""
        with self.lock:
            self.complete_logger_writers(run)
            self._closed_writers += self._writers.pop(run, ())
            excess_count = len(self._closed_writers) - _MAX_CLOSED_WRITER_COUNT
            oldest_writers = [self._closed_writers.popleft() for _ in range(excess_count)]
        for writer in oldest_writers:
            writer.wait_until_sent()

    def route_logger_call(self, call: LoggerCall, run: Run) -> None:
        self.call_handlers.get(call.key, run.logger_calls.append)(call)

    def flush_outputs(self, timeout: float) -> None:
        """Saves the runs for at most `timeout` seconds, and closes the writers of ended runs."""
        for mirrors in list(self.mirrors):
            mirrors.flush_changes(timeout)
        with self.lock:
            ended_runs = [run for run in self._writers if run.status != "running"]
            writers = [writer for run in ended_runs for writer in self._writers.pop(run)]
            writers += [self._closed_writers.popleft() for _ in range(len(self._closed_writers))]
            open_writers = [writer for others in self._writers.values() for writer in others]
        for writer in open_writers:
            writer.flush_deltas(timeout)
        for writer in writers:
            writer.mark_complete()
        self.saver.flush_runs(timeout)
        for writer in writers:
            writer.wait_for_upload()


registry = RunRegistry()
os.register_at_fork(after_in_child=lambda: RunRegistry.__init__(registry))
