"""The Unix datagram socket over which the ranks' exits reach the kernel.

Senders connect when they start. From then on the channel needs neither its path nor disk space, so
it works when TMPDIR is full or has been cleaned.
"""

import json
import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from nbdist.protocol.hosts import RankExit

_SOCKET_FILE = "exits"
_MAX_MESSAGE_BYTES = 1 << 16  # two output tails, with every byte escaped by JSON
_BUFFER_BYTES = 16 * _MAX_MESSAGE_BYTES


class ExitReceiver:
    """The kernel's end of the channel of the cluster in `directory`."""

    def __init__(self, directory: Path) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
        self._socket.setblocking(False)
        self._socket.bind(str(directory / _SOCKET_FILE))

    def receive_exits(self) -> Iterator[tuple[int, RankExit]]:
        """Yields `(rank, exit)` for each queued message, without blocking."""
        with suppress(OSError):  # the queue is empty, or the socket is closed
            while True:
                rank, fields = json.loads(self._socket.recv(_MAX_MESSAGE_BYTES))
                yield rank, RankExit.from_fields(*fields)

    def close(self) -> None:
        self._socket.close()


class ExitSender:
    """The end of a rank monitor or of the heartbeat server."""

    def __init__(self, directory: Path) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        self._socket.connect(str(directory / _SOCKET_FILE))

    def try_send_exit(self, rank: int, rank_exit: RankExit) -> bool:
        """Never blocks. Returns False if the kernel's queue is full, or the kernel is gone."""
        try:
            self._socket.send(json.dumps([rank, rank_exit]).encode(), socket.MSG_DONTWAIT)
        except OSError:
            return False
        return True
