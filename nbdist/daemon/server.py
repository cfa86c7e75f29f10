"""The main loop of a supervisor process: accepts clients, publishes its state, and times out."""

import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, Protocol

from nbdist.errors import ClusterError

from .registry import NOTICE_FILE, ClusterEntry, format_idle_hours, write_entry

_POLL_SECONDS = 0.1


class Service(Protocol):
    """The running ranks. The properties are polled, and must not block."""

    @property
    def size(self) -> int: ...

    @property
    def is_running(self) -> bool:
        """False once a client has stopped the ranks."""

    @property
    def is_busy(self) -> bool: ...

    @property
    def unreported_failure(self) -> str:
        """The message of the latest failed job that no client has shown, or ""."""

    def serve_connection(self, connection: socket.socket) -> None:
        """Runs on a thread of its own, until the client has left."""

    def stop(self, notice_path: Path) -> None:
        """Stops the ranks, saves their runs, and writes undelivered notices to `notice_path`."""


def main(entry: ClusterEntry, lock: int, create_service: Callable[[], Service]) -> NoReturn:
    """Runs the cluster `entry`. The descriptor `lock` stays open until this process exits."""
    os.set_inheritable(lock, False)
    daemon = _Daemon(entry)
    try:
        daemon.run(create_service)
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # the controller ends the ranks
    sys.exit()


class _Daemon:
    """Only the main thread writes the entry. Clients mark it as ended, once its lock is free."""

    def __init__(self, entry: ClusterEntry) -> None:
        self._entry = entry
        self._directory = entry.directory
        self._is_stop_requested = False

    def run(self, create_service: Callable[[], Service]) -> None:
        with socket.socket(socket.AF_UNIX) as listener:
            try:
                service = self._start_service(listener, create_service)
            except KeyboardInterrupt:
                self._publish_end("was stopped during its start")
                return
            except (ClusterError, OSError) as error:
                cause = str(error).removeprefix("the cluster did not start: ")
                self._publish_end(f"did not start: {cause}")
                return
            is_timed_out = self._serve_clients(listener, service)
        now = time.strftime("on %F at %R")
        if is_timed_out:
            idle_time = format_idle_hours(self._entry.idle_timeout)
            self._publish_end(f"ended {now}, after {idle_time} with no client", is_expected=False)
        else:
            self._publish_end(f"was stopped {now}")
        service.stop(self._directory / NOTICE_FILE)

    def _start_service(
        self, listener: socket.socket, create_service: Callable[[], Service]
    ) -> Service:
        signal.pthread_sigmask(signal.SIG_SETMASK, [])  # the client's mask is inherited
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, self._cancel_start)
        self._publish_state(pid=os.getpid())
        with suppress(FileNotFoundError):
            os.unlink(self._entry.socket_path)
        listener.bind(self._entry.socket_path)
        listener.listen()
        service = create_service()
        for signal_number in signal.SIGINT, signal.SIGTERM:
            signal.signal(signal_number, self._request_stop)
        return service

    def _serve_clients(self, listener: socket.socket, service: Service) -> bool:
        """Returns True after the idle timeout, and False after a request to stop."""
        listener.settimeout(_POLL_SECONDS)
        client_threads: list[threading.Thread] = []
        last_use_time = time.monotonic()
        while service.is_running and not self._is_stop_requested:
            if (is_busy := service.is_busy) or client_threads:
                last_use_time = time.monotonic()
            client_threads = [thread for thread in client_threads if thread.is_alive()]
            self._publish_state(
                state="busy" if is_busy else "idle",
                size=service.size,
                has_client=bool(client_threads),
                unreported_failure=service.unreported_failure,
            )
            idle_hours = (time.monotonic() - last_use_time) / 3600
            if not (is_busy or client_threads) and idle_hours > self._entry.idle_timeout:
                return True
            with suppress(TimeoutError, ConnectionError):
                arguments = service, listener.accept()[0]
                client_threads.append(
                    threading.Thread(target=_serve_client, args=arguments, daemon=True)
                )
                client_threads[-1].start()
        return False

    def _cancel_start(self, *_: object) -> None:
        self._publish_state(state="stopping")
        signal.raise_signal(signal.SIGINT)

    def _request_stop(self, *_: object) -> None:
        self._is_stop_requested = True

    def _publish_end(self, reason: str, is_expected: bool = True) -> None:
        self._publish_state(state="stopping", end_reason=reason, is_end_expected=is_expected)

    def _publish_state(self, **changes: Any) -> None:
        if (entry := replace(self._entry, **changes)) != self._entry:
            with suppress(OSError):  # a full disk must not end the ranks; the next poll retries
                write_entry(entry, self._directory)
                self._entry = entry


def _serve_client(service: Service, connection: socket.socket) -> None:
    with connection:
        service.serve_connection(connection)
