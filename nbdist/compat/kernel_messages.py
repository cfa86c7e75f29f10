"""Observes ipykernel's outgoing messages and incoming connections, for which it has no hooks."""

import os
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

lazy import zmq

from .ipython import JupyterMessage


def observe_sent_messages(
    kernel: Any, message_types: Collection[str], on_message: Callable[[JupyterMessage], None]
) -> None:
    """Calls `on_message` after each message of `message_types`, on the thread that sent it.

    Streams, displays, results and tracebacks have separate publishers, which share one `Session`.
    """
    original_send, kernel_pid = kernel.session.send, os.getpid()

    def send_and_notify(*args: Any, **kwargs: Any) -> Any:
        message = original_send(*args, **kwargs)
        # A forked child inherits this patch, and possibly a lock that `on_message` needs.
        if message and message["header"]["msg_type"] in message_types and os.getpid() == kernel_pid:
            on_message(message)
        return message

    kernel.session.send = send_and_notify


def monitor_connections(kernel: Any, delays: Sequence[float], callback: Callable[[], None]) -> None:
    """Calls `callback` on a thread after each of `delays`, in seconds, whenever a client connects.

    Jupyter Server connects to the IOPub socket once for each page. Nothing else that a page does
    reaches a kernel while it executes a cell.
    """

    def poll_events(monitor: Any) -> None:
        remaining_delays: list[float] = []
        with suppress(zmq.ContextTerminated), monitor:  # an open socket would block the exit
            while True:
                if monitor.poll(remaining_delays.pop(0) * 1000 if remaining_delays else None):
                    monitor.recv_multipart()
                    remaining_delays = list(delays)
                else:
                    callback()

    def start_monitor() -> None:
        monitor = kernel.iopub_thread.socket.get_monitor_socket(zmq.EVENT_ACCEPTED)
        threading.Thread(
            target=poll_events, args=[monitor], name="nbdist connections", daemon=True
        ).start()

    kernel.iopub_thread.schedule(start_monitor)  # only that thread may use the socket
