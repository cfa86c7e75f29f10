"""Sends pickled messages over a stream socket that only this user can reach."""

import pickle
import socket
import threading
from contextlib import suppress
from typing import Any

from nbdist.system.interrupts import InterruptGuard

_HEADER_BYTES = 8


class Channel:
    """Owns `connection`. Any thread may send, and one receives."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._send_lock = threading.Lock()

    def send_message(self, message: object) -> None:
        """Raises `OSError` if the peer has gone."""
        data = pickle.dumps(message)
        with InterruptGuard(), self._send_lock:  # a partial message would corrupt the stream
            self._connection.sendall(len(data).to_bytes(_HEADER_BYTES) + data)

    def receive_message(self) -> Any:
        """Raises `OSError` if the peer has gone."""
        length = int.from_bytes(self._receive_bytes(_HEADER_BYTES))
        return pickle.loads(self._receive_bytes(length))

    def stop_receiving(self) -> None:
        """Makes `receive_message` raise once it has returned the messages that have arrived."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RD)

    def close(self) -> None:
        """Also ends the calls that other threads are blocked in."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._connection.close()

    def _receive_bytes(self, length: int) -> bytearray:
        data = bytearray(length)
        remaining = memoryview(data)
        while remaining:
            if not (received_count := self._connection.recv_into(remaining)):
                raise ConnectionResetError("the peer has closed the connection")
            remaining = remaining[received_count:]
        return data
