"""Sends a rank's messages to the supervisor."""

from typing import Any

from nbdist.protocol.encoding import encode_message
from nbdist.protocol.jobs import JUPYTER_MESSAGE_TYPE, RankMessage


def send_message(kernel: Any, message: RankMessage) -> None:
    """Any thread may call it. Messages arrive in the order of the calls."""
    buffers = [encode_message(message)]
    kernel.session.send(kernel.iopub_socket, JUPYTER_MESSAGE_TYPE, {}, buffers=buffers)
