"""Overrides of ipyparallel's controller, whose methods and attributes are not documented API."""

import itertools
import threading
from typing import Any

import zmq
from ipyparallel.controller.app import IPController


class RelayController(IPController):  # type: ignore[misc]
    """A controller that only relays messages. ipyparallel has no option for either change."""

    def init_hub(self) -> None:
        super().init_hub()
        # Otherwise the hub parses every relayed message, and stores its id indefinitely.
        self.hub.monitor.setsockopt(zmq.UNSUBSCRIBE, b"")
        # Rank monitors detect deaths, so `start` gets an empty thread instead of another process.
        self.heartmonitor_process = threading.Thread()


class UnixSocketController(RelayController):
    """A controller for `transport="ipc"`, whose sockets other users and clusters cannot reach."""

    _socket_numbers = itertools.count(1)

    def next_port(self, pool_name: str = "") -> int:
        """The number only names a socket file, so no TCP port is bound to find a free one."""
        return next(self._socket_numbers)

    def construct_url(self, *args: Any, **kwargs: Any) -> str:
        """The base class puts "-" before a socket's number, where engines and clients put ":"."""
        return ":".join(super().construct_url(*args, **kwargs).rsplit("-", 1))
