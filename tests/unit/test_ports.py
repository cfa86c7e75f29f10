"""A reserved port is kept for the server that will bind it."""

import socket

import pytest
import zmq

from nbdist.system.network import reserve_port


def test_reserved_port_is_in_use_except_for_zeromq():
    with reserve_port() as port:
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(("127.0.0.1", port))
        with zmq.Context() as context, context.socket(zmq.ROUTER) as server:
            server.bind(f"tcp://127.0.0.1:{port}")
            socket.create_connection(("127.0.0.1", port), 5).close()
