"""Streams bytes to one reader: over a Unix socket, or between hosts over encrypted ZeroMQ."""

import io
import secrets
import socket
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import zmq

from nbdist.system.directories import restore_directory

type Endpoint = Path | str
"""Where a sender listens: a private directory for Unix sockets, or its host's address for TCP."""
CHUNK_BYTES = 1 << 22
_RECEIVE_TIMEOUT_MILLISECONDS = 20_000


def serve_stream(buffers: list[Any], endpoint: Endpoint) -> AbstractContextManager[str]:
    """Sends `buffers` from a thread to the first reader, and clears the list to release them.

    The context yields the address. It is the only credential that a reader needs.
    """
    if isinstance(endpoint, Path):
        restore_directory(endpoint)
        return _serve_unix_socket(buffers, endpoint / secrets.token_hex(4))
    return _serve_tcp_socket(buffers, endpoint)


@contextmanager
def open_stream(address: str) -> Iterator[Any]:
    """Yields a binary file that reads from an address of `serve_stream`."""
    if address.startswith("tcp://"):
        with zmq.Context() as context, context.socket(zmq.PULL) as receiver:
            url, public_key = address.split(" ")
            receiver.curve_publickey, receiver.curve_secretkey = zmq.curve_keypair()
            receiver.curve_serverkey, receiver.rcvhwm = public_key.encode(), 4
            receiver.rcvtimeo, receiver.linger = _RECEIVE_TIMEOUT_MILLISECONDS, 0
            receiver.connect(url)
            yield io.BufferedReader(_FrameReader(receiver))
    else:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(address)
            with connection.makefile("rb") as file:
                yield file


@contextmanager
def _serve_unix_socket(buffers: list[Any], path: Path) -> Iterator[str]:
    def send_buffers() -> None:
        # OSError: the reader may disconnect early.
        with suppress(OSError), listener, listener.accept()[0] as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, CHUNK_BYTES)
            for buffer in buffers:
                connection.sendall(buffer)
        buffers.clear()

    listener = socket.create_server(str(path), family=socket.AF_UNIX)
    threading.Thread(target=send_buffers, name="nbdist payload", daemon=True).start()
    try:
        yield str(path)
    finally:
        with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(path))  # unblocks accept() if no reader connected
        path.unlink(missing_ok=True)


@contextmanager
def _serve_tcp_socket(buffers: list[Any], host: str) -> Iterator[str]:
    def send_buffers() -> None:
        with suppress(zmq.ContextTerminated), sender:
            for buffer in (memoryview(buffer) for buffer in buffers):
                for offset in range(0, buffer.nbytes, CHUNK_BYTES):
                    sender.send(buffer.cast("B")[offset : offset + CHUNK_BYTES], copy=False)
            buffers.clear()
            is_finished.wait()  # closing the socket would drop the queued frames

    context, is_finished = zmq.Context(), threading.Event()
    sender = context.socket(zmq.PUSH)
    public_key, sender.curve_secretkey = zmq.curve_keypair()
    sender.curve_server, sender.sndhwm, sender.linger = True, 4, 0
    port = sender.bind_to_random_port("tcp://*")
    threading.Thread(target=send_buffers, name="nbdist payload", daemon=True).start()
    try:
        yield f"tcp://{host}:{port} {public_key.decode()}"
    finally:
        is_finished.set()
        context.term()


class _FrameReader(io.RawIOBase):
    """Presents the frames of a ZeroMQ socket as a byte stream."""

    def __init__(self, receiver: Any) -> None:
        self._receiver = receiver
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        with suppress(zmq.Again):  # a timeout means that the sender is gone: end of file
            self._unread = self._unread or self._receiver.recv(copy=False).buffer
        nbytes = min(len(target), len(self._unread))
        target[:nbytes], self._unread = self._unread[:nbytes], self._unread[nbytes:]
        return nbytes
