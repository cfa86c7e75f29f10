"""Finds and shuts down TCP connections whose descriptors another library owns."""

import socket
from collections.abc import Collection
from contextlib import suppress

import psutil

type Connection = tuple[tuple[str, int], tuple[str, int]]
"""The local address and the remote address."""


def list_connections() -> dict[Connection, int]:
    """Returns this process's TCP connections, each with its descriptor."""
    entries = psutil.Process().net_connections("tcp")
    return {(entry.laddr, entry.raddr): entry.fd for entry in entries if entry.raddr}


def shut_down_connections(connections: Collection[Connection]) -> None:
    """Makes both ends of those `connections` that still exist read an end of file."""
    for connection, descriptor in list_connections().items():
        if connection in connections:
            with suppress(OSError):  # its owner has just closed it
                borrowed_socket = socket.socket(fileno=descriptor)
                try:
                    borrowed_socket.shutdown(socket.SHUT_RDWR)
                finally:
                    borrowed_socket.detach()
