"""What a script's rank does under every launcher: it passes on what it logs, from a thread."""

import atexit
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator

from ..activity import Activity
from ..context import context
from ..deltas import RunCursor
from ..locations import create_forwarding_cursor
from ..notices import post_notice
from ..pending import flush_pending_points
from ..registry import registry
from ..run import Run, Status, get_status_at_exit
from ..system_series import sample_activity, sample_process
from .merger import RankMessage, RunMerger, RunUpdate

FAILURE_SAVE_TIMEOUT_SECONDS = 3
_SEND_INTERVAL_SECONDS = 0.2
_DELIVERY_POLL_SECONDS = 0.002
_DELIVERY_TIMEOUT_SECONDS = 60


class Relay(ABC):
    """Sends this rank's updates to the writer, or merges all ranks' if it is the writer."""

    def __init__(self, rank: int, launch_id: tuple[float, str]) -> None:
        self.rank = rank
        self.launch_id = launch_id
        """A timestamp and a token that are equal on all ranks, and unique to this launch."""
        self.run_ids: set[str] = set()
        """Of the runs that this rank has published."""
        self._lock = threading.RLock()
        self._cursors: list[RunCursor] = []
        self._unsent_sources: dict[str, str] = {}
        self._separate_merger: RunMerger | None = None
        self._thread: threading.Thread | None = None
        self._is_stopped = self._is_writer_stalled = False
        self._pid = os.getpid()

    def publish_run(self, run: Run) -> None:
        """Passes on this rank's share of `run` until it has ended."""
        with self._lock:
            self._cursors.append(create_forwarding_cursor(run, self.deliver_updates))
            self._unsent_sources[run.id] = run.source
            self.run_ids.add(run.id)
            self._relay_updates()
            self._start_thread()
        self._register_exit_handler()

    def end_run(self, run: Run, status: Status) -> None:
        """Ends this rank's share of `run`."""
        run.status = status
        with registry.lock:
            context.deselect_ended_runs()  # which completes its activity
        self._relay_updates()

    @abstractmethod
    def _get_merger(self) -> RunMerger | None:
        """Returns None unless this rank is the writer."""

    @abstractmethod
    def _send_message(self, message: RankMessage) -> None:
        """Raises `ConnectionError` if the writer cannot be reached any more."""

    @abstractmethod
    def _receive_messages(self) -> list[RankMessage]:
        """On the writer, the messages that have arrived, in each rank's order."""

    @abstractmethod
    def _finish_transfers(self, has_failed: bool) -> None:
        """At exit, returns once this rank's messages are saved or another rank will save them."""

    @abstractmethod
    def _is_delivering(self) -> bool:
        """Whether the writer has yet to receive a message of this rank."""

    def deliver_updates(self) -> None:
        """After a timeout, it does not wait again until the writer has caught up."""
        self._relay_updates()
        deadline = time.monotonic() + (0 if self._is_writer_stalled else _DELIVERY_TIMEOUT_SECONDS)
        while (is_delivering := self._is_delivering()) and time.monotonic() < deadline:
            time.sleep(_DELIVERY_POLL_SECONDS)
        self._is_writer_stalled = is_delivering

    def _read_activity_without_run(self) -> Activity | None:
        """For `RankMessage.activity`, if it is due."""
        return None

    def _wait_for_interval(self) -> None:
        time.sleep(_SEND_INTERVAL_SECONDS)

    def _relay_updates(self, exit_status: Status | None = None) -> None:
        with self._lock:
            activity = None if self._cursors else self._read_activity_without_run()
            message = RankMessage(self.rank, list(self._read_updates()), exit_status, activity)
            if merger := self._get_merger():
                for each_message in *self._receive_messages(), message:
                    merger.merge_message(each_message)
            elif message.updates or exit_status or activity:
                try:
                    self._send_message(message)
                except ConnectionError as error:
                    self._save_separately(message, error)

    def _measure_activity(self) -> None:
        run = context.current_run
        if tracker := context.activity_tracker:
            tracker.update_run_activity()
            tracker.pop_updated_activity()  # it is read from the runs instead
            if run and self.rank in run.activity:
                sample_activity(run, self.rank, run.activity[self.rank])
        elif run:
            sample_process(run, self.rank)

    def _read_updates(self) -> Iterator[RunUpdate]:
        self._measure_activity()
        for cursor in list(self._cursors):
            if delta := cursor.read_delta():
                source = self._unsent_sources.pop(cursor.run.id, "")
                if delta.header.status != "running":
                    self._cursors.remove(cursor)
                yield RunUpdate(delta, cursor.run.activity.get(self.rank), source)

    def _save_separately(self, message: RankMessage, error: ConnectionError) -> None:
        """Keeps points that cannot reach the writer, in runs of this rank's own."""
        if not self._separate_merger:
            if not any(update.delta.has_logged_points for update in message.updates):
                return
            self._separate_merger = RunMerger()
            post_notice(
                f"nbdist saves rank {self.rank}'s further points as a separate run: {error}"
            )
        updates = []
        for update in message.updates:
            header = update.delta.header
            header = header._replace(id=f"{header.id}-rank{self.rank}", logger_options={})
            updates.append(update._replace(delta=update.delta._replace(header=header)))
        self._separate_merger.merge_message(message._replace(updates=updates))

    def _start_thread(self) -> None:
        if not self._thread:
            self._thread = threading.Thread(target=self._run_loop, name="nbdist relay", daemon=True)
            self._thread.start()

    def _run_loop(self) -> None:
        while True:
            self._wait_for_interval()
            flush_pending_points(wait=False)
            with self._lock:
                if self._is_stopped:
                    return
                self._relay_updates()

    def _register_exit_handler(self) -> None:
        """Again each time, so that it runs first, while the world and the loggers still exist."""
        atexit.unregister(self._finish_at_exit)
        atexit.register(self._finish_at_exit)

    def _finish_at_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        flush_pending_points(wait=True)
        exit_status = get_status_at_exit(Run())
        with self._lock:  # so that a run's last update has its last activity
            for cursor in self._cursors:
                if cursor.run.status == "running":
                    cursor.run.status = get_status_at_exit(cursor.run)
            if context.activity_tracker:
                context.activity_tracker.switch_run(None)
            self._relay_updates(exit_status)
        has_failed = exit_status != "finished"
        if has_failed:  # the job may be aborted while the ranks wait for each other
            registry.saver.flush_runs(FAILURE_SAVE_TIMEOUT_SECONDS)
        self._finish_transfers(has_failed)


def split_bytes(data: bytes, chunk_size: int) -> list[memoryview]:
    return [
        memoryview(data)[start : start + chunk_size] for start in range(0, len(data), chunk_size)
    ]
