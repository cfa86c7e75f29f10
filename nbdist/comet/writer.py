"""Feeds a run to the uploader processes that hold its Comet experiments.

The SDK allows one experiment a process, patches other libraries and may block for long. In a
process of its own it disturbs neither training nor the user's experiments, and it still saves
what it has when the kernel is killed.
"""

import atexit
import functools
import json
import os
import pickle
import shlex
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import IO, cast

from nbdist.system.working_directory import get_working_directory
from nbdist.tracking.deltas import RunCursor, RunDelta
from nbdist.tracking.loggers import WriterState
from nbdist.tracking.notices import format_notice_path, post_notice
from nbdist.tracking.run import Run
from nbdist.tracking.series import LOGGED_KINDS

from .assets import Asset, list_assets
from .options import CometOptions, select_comet_variables
from .switches import SWITCHES
from .uploader import UploaderReport

_SEND_INTERVAL_SECONDS = 0.5
_OFFLINE_TIMEOUT_SECONDS = 15.0
_OFFLINE_EXIT_TIMEOUT_SECONDS = 60.0  # a scheduler may kill the uploader once the script exits
_ONLINE_TIMEOUT_SECONDS = 2.0

_active_writer_limit = threading.Semaphore(4)  # or a quick sweep would start a process a run
_is_exiting = threading.Event()
_sending_writers: set[CometWriter] = set()


class CometWriter:
    """Sends one run's deltas to its uploaders, from a thread of its own, after `state`."""

    def __init__(self, run: Run, options: CometOptions, state: WriterState | None) -> None:
        self._run = run
        self._cursor = RunCursor(run, kinds=LOGGED_KINDS)
        self._cursor.offsets.update(state.offsets if state else {})
        self._cursor.artifact_count = state.artifact_count if state else 0
        self._is_suspended = False
        self._options = replace(options, extends_archive=bool(state) and not options.resumes)
        self._uploaders: dict[str, _UploaderProcess] = {}
        self._is_complete, self._is_sent = threading.Event(), threading.Event()
        self._completion_time = 0.0
        self._flush_requests: SimpleQueue[threading.Event] = SimpleQueue()
        self._is_active = _active_writer_limit.acquire(blocking=False)
        self._working_directory = get_working_directory()
        self._environment = {
            **os.environ,
            **select_comet_variables(options.variables),
            **select_comet_variables(os.environ),
        }
        self._thread = threading.Thread(target=self._run_thread, name="nbdist Comet", daemon=True)
        _sending_writers.add(self)
        self._thread.start()

    def flush_deltas(self, timeout: float) -> None:
        if self._is_active and not self._is_sent.is_set():
            self._flush_requests.put(is_flushed := threading.Event())
            is_flushed.wait(timeout)

    def mark_complete(self) -> None:
        self._completion_time = self._completion_time or time.monotonic()
        self._is_complete.set()
        self._flush_requests.put(threading.Event())

    def wait_for_upload(self) -> None:
        if not self._wait_for_uploaders():
            post_notice(
                f"The run {self._run.name!r} is still uploading to Comet.", is_warning=False
            )

    def suspend_upload(self) -> WriterState:
        """Waits for the uploaders, since they may be killed with this process."""
        self._is_suspended = True
        self.mark_complete()
        self._is_sent.wait()
        self._is_suspended = self._wait_for_uploaders()  # or their archives may stay separate
        return WriterState(self._cursor.offsets, self._cursor.artifact_count)

    def _wait_for_uploaders(self) -> bool:
        """Returns whether they have exited before the timeout."""
        offline_timeout = _OFFLINE_TIMEOUT_SECONDS
        if _is_exiting.is_set():
            self.wait_until_sent()
            offline_timeout = _OFFLINE_EXIT_TIMEOUT_SECONDS
        while self._thread.is_alive():
            is_online = any(uploader.is_online for uploader in list(self._uploaders.values()))
            timeout = _ONLINE_TIMEOUT_SECONDS if is_online else offline_timeout
            if time.monotonic() > self._completion_time + timeout:
                return False
            self._thread.join(0.05)
        return True

    def wait_until_sent(self) -> None:
        """An uploader reads its input at once, however slow Comet is."""
        if self._is_complete.is_set():
            self._is_sent.wait(_OFFLINE_TIMEOUT_SECONDS)

    def _run_thread(self) -> None:
        # The uploaders inherit this thread's mask. So a signal to all descendants of the kernel,
        # as in VS Code's restart, only ends their input, even while they start.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
        while not (self._is_active or self._is_suspended or _is_exiting.is_set()):
            self._is_active = _active_writer_limit.acquire(timeout=0.1)
        try:
            self._upload_run()
        finally:
            if self._is_active:
                _active_writer_limit.release()

    def _upload_run(self) -> None:
        try:
            self._send_deltas()
        except OSError as error:
            post_notice(f"Comet did not get the run {self._run.name!r}: {error}")
        finally:
            for uploader in self._uploaders.values():
                uploader.close_input()
            self._is_sent.set()
            while not self._flush_requests.empty():
                self._flush_requests.get().set()
            _sending_writers.discard(self)
        archives = [uploader.wait_for_archive() for uploader in self._uploaders.values()]
        is_continued = self._is_suspended and not self._options.resumes  # in the same archives
        paths = [] if is_continued else [format_notice_path(path) for path in archives if path]
        if paths and self._run.sweep:
            _announce_sweep_archives(self._run.sweep.id, os.path.dirname(paths[0]))
        elif paths:
            command = shlex.join(["comet", "upload", *paths])
            post_notice(f"Comet saved the run offline. To upload it: {command}", is_warning=False)

    def _send_deltas(self) -> None:
        is_flushed = threading.Event()
        while True:
            is_last = self._is_complete.is_set()
            if delta := self._cursor.read_delta():
                header = delta.header._replace(logger_options={"comet": self._options})
                delta = delta._replace(header=header)
                if self._options.per_rank:
                    for rank in range(delta.header.world_size):
                        self._ensure_uploader(rank).send_message(_filter_by_rank(delta, rank))
                else:
                    self._ensure_uploader(0).send_message(delta)
                for asset in list_assets(delta, self._run.files):
                    rank = asset.rank if self._options.per_rank else 0
                    self._ensure_uploader(rank).send_message(asset)
            is_flushed.set()
            if is_last:
                return
            with suppress(Empty):
                is_flushed = self._flush_requests.get(timeout=_SEND_INTERVAL_SECONDS)

    def _ensure_uploader(self, rank: int) -> _UploaderProcess:
        if self._working_directory is None:
            raise FileNotFoundError("the working directory has been deleted")
        key = self._options.get_rank_key(rank)
        if key not in self._uploaders:
            self._uploaders[key] = _UploaderProcess(
                rank, self._working_directory, self._environment
            )
        return self._uploaders[key]


@functools.cache
def _announce_sweep_archives(_sweep_id: str, directory: str) -> None:
    """Cached, so that a sweep has one notice, and not one for each trial."""
    pattern = os.path.join(shlex.quote(directory), "*.zip")
    post_notice(
        f"Comet saves the trials offline. To upload all runs there: comet upload {pattern}",
        is_warning=False,
    )


def _filter_by_rank(delta: RunDelta, rank: int) -> RunDelta:
    return delta._replace(
        series={
            (key, kind): points for (key, kind), points in delta.series.items() if key[1] == rank
        },
        logger_calls=[call for call in delta.logger_calls if call.rank == rank],
    )


@atexit.register
def _send_remaining_deltas() -> None:
    """The writers' threads end with this process, but the uploaders continue."""
    _is_exiting.set()
    for writer in list(_sending_writers):
        writer.wait_until_sent()


os.register_at_fork(after_in_child=_sending_writers.clear)


class _UploaderProcess:
    """A running `nbdist.comet.uploader`."""

    def __init__(self, rank: int, working_directory: str, environment: dict[str, str]) -> None:
        self.is_online = False
        self._archive_path = ""
        self._process = subprocess.Popen(
            [sys.executable, "-c", f"from nbdist.comet.uploader import main; main({rank})"],
            cwd=working_directory,
            env=environment | SWITCHES | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # so that it survives the kernel's interrupts and restarts
        )
        self._input = cast(IO[bytes], self._process.stdin)
        self._reader = threading.Thread(target=self._read_reports, daemon=True)
        self._reader.start()

    def send_message(self, message: RunDelta | Asset | None) -> None:
        with suppress(BrokenPipeError):  # the process has reported why it exited
            pickle.dump(message, self._input)
            self._input.flush()

    def close_input(self) -> None:
        self.send_message(None)  # an explicit end, since a fork of ours may hold the pipe open
        with suppress(BrokenPipeError):
            self._input.close()

    def wait_for_archive(self) -> str:
        """Waits for the process to exit. Returns the path of its offline archive, if any."""
        self._reader.join()
        return self._archive_path

    def _read_reports(self) -> None:
        with cast(IO[bytes], self._process.stdout) as lines:
            for line in lines:
                report = UploaderReport(*json.loads(line))
                if report.kind == "online":
                    self.is_online = True
                elif report.kind == "archive":
                    self._archive_path = report.text
                else:
                    post_notice(report.text, is_warning=report.kind == "warning")
        if status := self._process.wait():
            post_notice(
                f"Comet did not get all of the run: its process ended with status {status}."
            )
