"""Tracks how much of each rank's output has arrived, and recovers the rest when a rank dies."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from nbdist.engine.files import RankFiles
from nbdist.protocol.hosts import OutputTail, RankExit
from nbdist.protocol.jobs import DisplayOutput, TextOutput
from nbdist.protocol.ranks import STREAM_NAMES

MAX_IDLE_CHARACTERS = 1_000_000


class RecoveredOutput(NamedTuple):
    """What a dead rank wrote but did not deliver."""

    messages: list[TextOutput]
    """Text that is too long for an error message, to be shown as ordinary output."""
    error_text: str


class OutputTracker:
    """Filters the output of the cluster in `directory`. Not thread-safe."""

    def __init__(self, directory: Path) -> None:
        self.idle_character_count = 0
        """How much output has arrived from idle ranks since a job last started."""
        self._directory = directory
        self._received_offsets: dict[tuple[int, str], int] = {}
        """By rank and stream name."""
        self._recovered_ranks: set[int] = set()

    def reset_idle_limit(self) -> None:
        self.idle_character_count = 0

    def filter_output(
        self, rank: int, message: TextOutput | DisplayOutput, is_idle: bool
    ) -> TextOutput | DisplayOutput | None:
        """Returns what to show of `message`, if anything.

        Output that arrives while its rank `is_idle` is limited, because it is buffered for a
        next job that may never start.
        """
        if isinstance(message, TextOutput):
            if rank in self._recovered_ranks:  # it was in transit, and would be a duplicate
                return None
            self._received_offsets[rank, message.stream_name] = message.end_offset
        if not is_idle:
            return message
        if self.idle_character_count > MAX_IDLE_CHARACTERS:
            return None
        text = message.text if isinstance(message, TextOutput) else str(message.content)
        self.idle_character_count += len(text)
        if self.idle_character_count <= MAX_IDLE_CHARACTERS:
            return message
        notice = "(further output between cells was dropped)\n"
        if isinstance(message, TextOutput):
            return replace(message, text=f"{text}\n{notice}")
        return TextOutput("stderr", notice, 0)

    def recover_output(self, rank: int, rank_exit: RankExit) -> RecoveredOutput:
        """Returns exactly what follows the received text. Later text of `rank` is dropped."""
        # There are no tails if the rank monitor was lost too.
        if rank in self._recovered_ranks or not rank_exit.output_tails:
            return RecoveredOutput([], "")
        self._recovered_ranks.add(rank)
        messages, error_text = [], ""
        for stream_name, tail in zip(STREAM_NAMES, rank_exit.output_tails, strict=True):
            data, missing_bytes = self._read_undelivered_bytes(rank, stream_name, tail)
            text = data.decode(errors="replace")
            if missing_bytes:
                text = f"({missing_bytes} bytes of {stream_name} were lost)\n{text}"
            if len(data) > len(tail.data):
                messages.append(
                    TextOutput(stream_name, text, tail.truncated_bytes + tail.file_size)
                )
            else:
                error_text += text
        return RecoveredOutput(messages, error_text)

    def _read_undelivered_bytes(
        self, rank: int, stream_name: str, tail: OutputTail
    ) -> tuple[bytes, int]:
        """Returns the available bytes, and how many before them are not available."""
        file_offset = self._received_offsets.get((rank, stream_name), 0) - tail.truncated_bytes
        if file_offset > tail.file_size:  # the rank died before it noticed a truncation
            file_offset = 0
        undelivered_bytes = tail.file_size - file_offset
        data = tail.data[max(0, len(tail.data) - undelivered_bytes) :]
        if len(data) < undelivered_bytes:
            path = RankFiles(self._directory, rank).get_output_path(stream_name)
            with suppress(OSError), path.open("rb") as file:  # a remote rank has none
                file.seek(max(0, file_offset), os.SEEK_DATA)  # skips what the rank has released
                data = file.read(tail.file_size - file.tell())
        return data, undelivered_bytes - len(data)
