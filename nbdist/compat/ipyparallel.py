"""The private names of ipyparallel's client."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import ipyparallel

type JupyterMessage = dict[str, Any]


class RawClient(ipyparallel.Client):  # type: ignore[misc]
    """A client that only sends and receives Jupyter messages.

    The public API cannot send a custom message type without waiting for a reply, and its records
    of requests and output grow without bound.

    Args:
        profile_directory: The controller's profile, which contains the connection file.
        on_message: Called on the client's I/O thread with each message that an engine publishes.
    """

    def __init__(
        self, profile_directory: Path, on_message: Callable[[JupyterMessage], None]
    ) -> None:
        self._on_message = on_message
        super().__init__(
            str(profile_directory / "security/ipcontroller-client.json"),
            profile_dir=str(profile_directory),
            ipython_dir=str(profile_directory),
        )
        self.session.digest_history_size = 0

    def activate(self, *_: object) -> None:
        """Disabled, because it would rebind the user's `%px` magics to this client."""

    def send_buffer(
        self, engine_name: str, message_type: str, buffer: bytes, *, is_control: bool
    ) -> None:
        """Queues a message for the engine's control or shell channel. Any thread may call it."""
        stream = self._control_stream if is_control else self._mux_stream
        self._io_loop.add_callback(
            self.session.send,
            stream,
            message_type,
            {},
            ident=engine_name.encode(),
            buffers=[buffer],
        )

    def _dispatch_iopub(self, frames: list[Any]) -> None:
        _, frames = self.session.feed_identities(frames, copy=False)
        self._on_message(self.session.deserialize(frames, copy=False))
