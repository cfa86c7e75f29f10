"""Converts between the records of `protocol.jobs` and Jupyter messages."""

from collections.abc import Callable, Iterable
from pathlib import Path

from nbdist.compat.ipyparallel import JupyterMessage, RawClient
from nbdist.protocol.encoding import decode_message, encode_message
from nbdist.protocol.jobs import (
    JUPYTER_MESSAGE_TYPE,
    ControlMessage,
    DisplayOutput,
    OutputBatch,
    RankMessage,
    ShellMessage,
    get_engine_name,
)

_DISPLAY_MESSAGE_TYPES = ("display_data", "update_display_data", "execute_result", "clear_output")


class RankClient:
    """A client of the controller in `directory`, which addresses engines by rank.

    It calls `on_message(rank, message)` on its I/O thread.
    """

    def __init__(
        self, directory: Path, size: int, on_message: Callable[[int, RankMessage], None]
    ) -> None:
        self._on_message = on_message
        self._rank_by_engine_name = {get_engine_name(rank): rank for rank in range(size)}
        self._raw_client = RawClient(directory, self._decode_message)

    def send_message(self, ranks: Iterable[int], message: ShellMessage | ControlMessage) -> None:
        buffer, is_control = encode_message(message), isinstance(message, ControlMessage)
        for rank in ranks:
            self._raw_client.send_buffer(
                get_engine_name(rank), JUPYTER_MESSAGE_TYPE, buffer, is_control=is_control
            )

    def close(self) -> None:
        self._raw_client.close(linger=0)

    def _decode_message(self, message: JupyterMessage) -> None:
        rank = self._rank_by_engine_name.get(message["metadata"].get("engine"))
        if rank is None:
            return
        if (message_type := message["msg_type"]) == JUPYTER_MESSAGE_TYPE:
            record = decode_message(message["buffers"][0])
            for item in record.messages if isinstance(record, OutputBatch) else [record]:
                self._on_message(rank, item)
        elif message_type in _DISPLAY_MESSAGE_TYPES:
            self._on_message(rank, DisplayOutput(message_type, message["content"]))
