"""Receives the heartbeats of rank monitors on other hosts, in a thread of the controller.

Neither end of the connection is the kernel or a rank, so a process that holds its GIL for hours is
never declared dead.
"""

import functools
import json
import signal
import time
from collections import Counter, deque
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import zmq

from nbdist.engine.exit_channel import ExitSender
from nbdist.engine.files import (
    ENGINE_FILE,
    READY_FILE,
    STACK_REQUEST_SUFFIX,
    VARIABLES_FILE,
    RankFiles,
    get_log_path,
    parse_rank,
    write_atomically,
)
from nbdist.protocol.hosts import (
    HEARTBEAT_INTERVAL_SECONDS,
    HOST_TIMEOUT_SECONDS,
    Heartbeat,
    MonitorCommand,
    RankExit,
    format_password_digest,
)
from nbdist.system.directories import restore_directory

SHUTDOWN_TIMEOUT_SECONDS = 2
_TICK_SECONDS = 0.02
_MAX_MESSAGE_BYTES = 1 << 20
_MAX_UNAUTHENTICATED_MESSAGES = 1000


class _Monitor(NamedTuple):
    """A connected rank monitor."""

    routing_id: bytes
    host: str


class HeartbeatServer:
    """Mirrors remote ranks' files into the cluster's directory, and detects lost hosts.

    The kernel then reads those files, and receives the ranks' exits, as it does for local ranks.
    """

    def __init__(self, directory: Path, port: int, secret_key: str) -> None:
        self.exited_ranks: set[int] = set()
        self._directory = directory
        self._exit_sender = ExitSender(directory)
        self._unsent_exits: deque[tuple[int, RankExit]] = deque()
        self._socket = zmq.Context().socket(zmq.ROUTER)
        self._socket.curve_server, self._socket.curve_secretkey = True, secret_key.encode()
        self._socket.maxmsgsize = _MAX_MESSAGE_BYTES
        self._socket.bind(f"tcp://*:{port}")
        self._verified_passwords: set[str] = set()
        self._monitors: dict[int, _Monitor] = {}
        self._ticks_since_heartbeat: Counter[int] = Counter()
        """By rank. Ticks, not time, so that suspending this host does not cause a timeout."""
        self._ranks_awaiting_connection_info: set[int] = set()
        self._stopped_ranks: set[int] = set()
        """Those whose monitors have been sent a shutdown command."""
        self._unauthenticated_messages: list[list[bytes]] = []

    def run_tick(self) -> None:
        """Receives for `_TICK_SECONDS`, then sends pending commands and checks for timeouts."""
        deadline = time.monotonic() + _TICK_SECONDS
        while (remaining_seconds := deadline - time.monotonic()) > 0:
            if not self._socket.poll(int(1000 * remaining_seconds) + 1):
                break
            self._handle_message(self._socket.recv_multipart())
        self._retry_authentication()
        self._send_connection_info()
        self._forward_stack_requests()
        self._ticks_since_heartbeat.update(self._monitors.keys())
        silent_ranks = self._find_silent_ranks(HOST_TIMEOUT_SECONDS)
        for host in {self._monitors[rank].host for rank in silent_ranks}:
            self._mark_host_lost(host)
        while self._unsent_exits and self._exit_sender.try_send_exit(*self._unsent_exits[0]):
            self._unsent_exits.popleft()

    def shut_down_monitors(self) -> None:
        """Commands every monitor to exit, and waits for their final heartbeats."""
        deadline = time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS
        while self._monitors and time.monotonic() < deadline:
            for rank in self._monitors.keys() - self._stopped_ranks:
                self._stop_rank(rank)
            if self._socket.poll(int(1000 * _TICK_SECONDS)):
                self._handle_message(self._socket.recv_multipart())

    def _handle_message(self, frames: list[bytes]) -> None:
        try:
            routing_id, text = frames
            heartbeat = Heartbeat.from_json(text)
            is_authenticated = self._verify_password(heartbeat.password)
        except ValueError, TypeError, AttributeError, RecursionError:
            return  # malformed: anyone who can read the launcher's command line can send one
        if not is_authenticated:
            self._unauthenticated_messages.append(frames)
        elif heartbeat.is_final:
            self._remove_monitor(heartbeat.rank, RankExit(-signal.SIGTERM))
        elif heartbeat.rank in self._stopped_ranks:
            self._send_to_monitor(routing_id, MonitorCommand(shut_down=True))
        else:
            self._record_heartbeat(routing_id, heartbeat)

    def _verify_password(self, password: str) -> bool:
        if password not in self._verified_passwords:
            with suppress(OSError):
                launcher_output = get_log_path(self._directory, "launcher").read_bytes()
                if format_password_digest(password).encode() in launcher_output:
                    self._verified_passwords.add(password)
        return password in self._verified_passwords

    def _retry_authentication(self) -> None:
        """A heartbeat may arrive before the launcher has forwarded its password's digest."""
        messages = self._unauthenticated_messages[-_MAX_UNAUTHENTICATED_MESSAGES:]
        self._unauthenticated_messages = []
        for frames in messages:
            self._handle_message(frames)

    def _record_heartbeat(self, routing_id: bytes, heartbeat: Heartbeat) -> None:
        rank = heartbeat.rank
        if rank not in self._monitors:
            self._ranks_awaiting_connection_info.add(rank)
        self._monitors[rank] = _Monitor(routing_id, heartbeat.host)
        self._ticks_since_heartbeat[rank] = 0
        files = RankFiles(self._directory, rank)
        with suppress(OSError):  # a full TMPDIR must not end the heartbeats
            restore_directory(self._directory)
            if heartbeat.stack_dump is not None:
                write_atomically(files.stack, heartbeat.stack_dump)
            write_atomically(files.resource_usage, json.dumps(heartbeat.resource_usage))
        if heartbeat.rank_exit:
            self._record_rank_exit(rank, heartbeat.rank_exit)
        self._send_command(rank, MonitorCommand())

    def _send_connection_info(self) -> None:
        ranks = self._ranks_awaiting_connection_info
        if ranks and (self._directory / READY_FILE).exists():
            connection_info = json.loads((self._directory / ENGINE_FILE).read_text())
            command = MonitorCommand(connection_info, self._variables_json)
            while ranks:
                self._send_command(ranks.pop(), command)

    @functools.cached_property
    def _variables_json(self) -> str:
        """Removes the file, so that the user's secrets do not stay on disk."""
        path = self._directory / VARIABLES_FILE
        text = path.read_text()
        path.unlink()
        return text

    def _forward_stack_requests(self) -> None:
        for request_file in self._directory.glob(f"*{STACK_REQUEST_SUFFIX}"):
            request_file.unlink(missing_ok=True)
            self._send_command(parse_rank(request_file.name), MonitorCommand(dump_stack=True))

    def _find_silent_ranks(self, timeout_seconds: float) -> list[int]:
        ticks = self._ticks_since_heartbeat
        return [rank for rank in self._monitors if ticks[rank] * _TICK_SECONDS > timeout_seconds]

    def _mark_host_lost(self, host: str) -> None:
        """Heartbeats are not in phase, so this includes ranks that would time out shortly."""
        timeout_seconds = HOST_TIMEOUT_SECONDS - 4 * HEARTBEAT_INTERVAL_SECONDS
        silent_ranks = self._find_silent_ranks(timeout_seconds)
        lost_ranks = [rank for rank in silent_ranks if self._monitors[rank].host == host]
        for rank in lost_ranks:
            self._stop_rank(rank)
            self._remove_monitor(rank, RankExit(0, (), host, lost_ranks))

    def _stop_rank(self, rank: int) -> None:
        self._send_command(rank, MonitorCommand(shut_down=True))
        self._stopped_ranks.add(rank)

    def _remove_monitor(self, rank: int, rank_exit: RankExit) -> None:
        self._monitors.pop(rank, None)
        self._record_rank_exit(rank, rank_exit)

    def _record_rank_exit(self, rank: int, rank_exit: RankExit) -> None:
        """Queues only the first exit of `rank`, so its monitor's report takes precedence."""
        if rank not in self.exited_ranks:
            self.exited_ranks.add(rank)
            self._unsent_exits.append((rank, rank_exit))

    def _send_command(self, rank: int, command: MonitorCommand) -> None:
        if rank in self._monitors:
            self._send_to_monitor(self._monitors[rank].routing_id, command)

    def _send_to_monitor(self, routing_id: bytes, command: MonitorCommand) -> None:
        self._socket.send_multipart([routing_id, json.dumps(command).encode()])
