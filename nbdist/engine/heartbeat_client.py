"""A remote rank monitor's end of the connection to the supervisor's heartbeat server."""

import json
import os
import shutil
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import psutil
lazy import zmq  # only the monitor needs it, after the fork

from nbdist.protocol.hosts import (
    HEARTBEAT_INTERVAL_SECONDS,
    SERVER_TIMEOUT_SECONDS,
    Heartbeat,
    MonitorCommand,
    RankExit,
)
from nbdist.system.environment import get_launcher_local_placement
from nbdist.system.gpus import get_rank_device

from .files import ENGINE_FILE, READY_FILE, VARIABLES_FILE, RankFiles
from .process_tree import kill_processes, list_process_trees
from .resource_usage import measure_resource_usage
from .stack_dump import StackFile

_POLL_TIMEOUT_MILLISECONDS = 50
_RECONNECT_INTERVAL_MILLISECONDS = 20
_TCP_TIMEOUT_MILLISECONDS = 1000
_FINAL_HEARTBEAT_LINGER_MILLISECONDS = 500
_TERMINATION_GRACE_SECONDS = 1
_MAX_STACK_DUMP_CHARACTERS = 100_000


class HeartbeatClient:
    """Reports a rank's resource usage, stack dump and exit, and executes the server's commands.

    The first command supplies the connection file that the rank's engine is waiting for.
    """

    def __init__(
        self,
        files: RankFiles,
        server_address: str,
        server_port: int,
        server_public_key: str,
        password: str,
    ) -> None:
        self._files = files
        self._stack_file = StackFile(files)
        self._is_registered = False
        self._server_address = server_address
        self._server_port = server_port
        self._server_public_key = server_public_key
        self._empty_heartbeat = Heartbeat(files.rank, socket.gethostname(), password)
        self._sent_state: tuple[str, RankExit | None] | None = None
        """The stack dump and exit that were last sent."""

    def monitor_rank(self, rank_pid: int, get_exit: Callable[[], RankExit | None]) -> None:
        """Sends heartbeats until shutdown or a timeout, then kills the rank and its descendants."""
        connection = self._connect_to_server()
        _install_termination_handlers(rank_pid)
        try:
            self._exchange_messages(connection, rank_pid, get_exit)
        finally:
            kill_processes(list_process_trees([psutil.Process()])[1:])
            shutil.rmtree(self._files.directory, ignore_errors=True)
            connection.send_json(self._empty_heartbeat._replace(is_final=True), zmq.NOBLOCK)
            connection.context.destroy(linger=_FINAL_HEARTBEAT_LINGER_MILLISECONDS)

    def _connect_to_server(self) -> zmq.Socket[bytes]:
        connection = zmq.Context().socket(zmq.DEALER)
        connection.curve_publickey, connection.curve_secretkey = zmq.curve_keypair()
        connection.curve_serverkey = self._server_public_key.encode()
        connection.reconnect_ivl = _RECONNECT_INTERVAL_MILLISECONDS
        # After a network outage, TCP's backoff would delay the next attempt by as long again.
        connection.tcp_maxrt = connection.connect_timeout = _TCP_TIMEOUT_MILLISECONDS
        connection.connect(f"tcp://{self._server_address}:{self._server_port}")
        return connection

    def _exchange_messages(
        self, connection: zmq.Socket[bytes], rank_pid: int, get_exit: Callable[[], RankExit | None]
    ) -> None:
        local_rank, _ = get_launcher_local_placement()
        _, gpu_uuid = get_rank_device(local_rank)
        parent_pid = os.getppid()
        # The timeout counts heartbeats, not time, so that a suspended host does not exceed it.
        unacknowledged_count, next_heartbeat_time = 0, 0.0
        while unacknowledged_count * HEARTBEAT_INTERVAL_SECONDS < SERVER_TIMEOUT_SECONDS:
            if not self._is_registered and os.getppid() != parent_pid:  # the launch was aborted
                return
            rank_exit = get_exit()  # first, so that the dump of a crash is complete
            stack_dump = self._stack_file.read_dump()[-_MAX_STACK_DUMP_CHARACTERS:]
            state = stack_dump, rank_exit
            has_changed = state != self._sent_state
            if has_changed or time.monotonic() > next_heartbeat_time:
                usage = measure_resource_usage(rank_pid, gpu_uuid)
                heartbeat = self._empty_heartbeat._replace(resource_usage=usage)
                if has_changed or unacknowledged_count:  # the last heartbeat may have been lost
                    heartbeat = heartbeat._replace(stack_dump=stack_dump, rank_exit=rank_exit)
                connection.send_json(heartbeat)
                self._sent_state = state
                unacknowledged_count += 1
                next_heartbeat_time = time.monotonic() + HEARTBEAT_INTERVAL_SECONDS
            while connection.poll(_POLL_TIMEOUT_MILLISECONDS):
                unacknowledged_count = 0
                command = MonitorCommand.from_json(connection.recv())
                if command.shut_down:
                    return
                self._execute_command(command, rank_pid)

    def _execute_command(self, command: MonitorCommand, rank_pid: int) -> None:
        if command.connection_info:
            interface = {"interface": f"tcp://{self._server_address}"}
            engine_file = self._files.directory / ENGINE_FILE
            engine_file.parent.mkdir(exist_ok=True)
            engine_file.write_text(json.dumps(command.connection_info | interface))
            (self._files.directory / VARIABLES_FILE).write_text(command.variables_json)
            (self._files.directory / READY_FILE).touch()
            self._is_registered = True
        if command.dump_stack:
            self._sent_state = None  # send the new dump even if it equals the previous one
            self._stack_file.request_dump(rank_pid)


def _install_termination_handlers(rank_pid: int) -> None:
    """On SIGTERM, as in a host's shutdown, terminates the rank and exits after a grace period.

    The peers must learn of the rank's exit before its sockets close.
    """

    def terminate_rank(*_: object) -> None:
        with suppress(ProcessLookupError):
            os.kill(rank_pid, signal.SIGTERM)
        signal.alarm(_TERMINATION_GRACE_SECONDS)

    signal.signal(signal.SIGTERM, terminate_rank)
    signal.signal(signal.SIGALRM, lambda *_: sys.exit())
