"""Captures everything that a rank writes, whether from Python, C, a fork or a subprocess.

Descriptors 1 and 2 point at files, which are read as they grow. Unlike a pipe, a file never blocks
a writer that holds the GIL, and it preserves the last output of a rank that crashes. Each chunk is
sent with its offset, from which `supervisor.output` determines what a dead rank did not deliver.
"""

import codecs
import io
import mmap
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from nbdist.compat.tqdm import redirect_progress_bars
from nbdist.protocol.jobs import PROGRESS_BAR_TYPE, DisplayOutput, OutputBatch, TextOutput
from nbdist.protocol.ranks import STREAM_NAMES

_DESCRIPTORS = dict(zip(STREAM_NAMES, (1, 2), strict=True))
_OTHER_STREAM_NAMES = dict(zip(STREAM_NAMES, reversed(STREAM_NAMES), strict=True))
_CHUNK_BYTES = 2**20
_RETAINED_BYTES = 2**22  # of what was sent, since it may still be in transit when the rank dies
_COMPARED_BYTES = 2**10
_MAX_BATCHED_CHARACTERS = 2**12  # a longer chunk ends its batch
_MAX_PENDING_STEPS = 100_000  # bounds the memory of a fork, which never sends
_MIN_FLUSH_INTERVAL_SECONDS = 0.02


class OutputCapture:
    """Redirects stdout and stderr to the files of `readers`, and passes their text to `send`.

    Before Python writes to one stream after the other has grown, or redraws a progress bar, the
    files' sizes are queued. Reading up to these sizes in turn preserves the order of the writes.
    """

    def __init__(
        self, readers: Mapping[str, io.FileIO], send: Callable[[OutputBatch], None]
    ) -> None:
        self._pid = os.getpid()
        self._send = send
        self._lock = threading.RLock()
        self._is_sending = False
        self._last_flush_time = 0.0
        self._files = {
            name: _OutputFile(name, reader, self._add_text) for name, reader in readers.items()
        }
        self._pending_steps: deque[Callable[[], None]] = deque(maxlen=_MAX_PENDING_STEPS)
        """Each adds output to the batch."""
        self._batch: list[TextOutput | DisplayOutput] = []
        self._queued_sizes = dict.fromkeys(readers, 0)
        self._last_stream_name = STREAM_NAMES[0]
        self._streams: dict[str, _Stream] = {}
        for name, fd in _DESCRIPTORS.items():
            with open(readers[name].name, "ab") as file:
                os.dup2(file.fileno(), fd)
            self._replace_stream(name)
        os.register_at_fork(before=self._write_partial_lines)  # or both processes would write them
        redirect_progress_bars(self._streams.values(), self._queue_progress_bar)

    def send_new_output(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            if self._is_sending:  # re-entered by a finalizer, such as a progress bar's
                return
            try:
                self._is_sending = True
                self._queue_all_text()
                for _ in range(len(self._pending_steps)):
                    self._pending_steps[0]()  # removed afterwards, in case of an interrupt
                    self._pending_steps.popleft()
                for name, file in self._files.items():  # a rewritten file may have its old size
                    file.send_new_text(self._queued_sizes[name])
                self._send_batch()
            finally:
                self._is_sending = False

    def end_job(self) -> None:
        """Sends the remaining output, and replaces a broken stream before it breaks the engine."""
        for name in STREAM_NAMES:
            try:
                getattr(sys, name).flush()
            except Exception:
                self._replace_stream(name)
        self.send_new_output()

    def _send_throttled(self) -> None:
        """A message for every flush would slow heavy output a hundredfold.

        It never blocks on the lock, which a frozen daemon thread may hold at interpreter exit.
        """
        is_due = time.monotonic() > self._last_flush_time + _MIN_FLUSH_INTERVAL_SECONDS
        if is_due and self._lock.acquire(blocking=False):
            try:
                self.send_new_output()
            finally:
                self._lock.release()
            self._last_flush_time = time.monotonic()

    def _replace_stream(self, name: str) -> None:
        before_write = partial(self._prepare_write, name)
        self._streams[name] = _Stream(_DESCRIPTORS[name], before_write, self._send_throttled)
        setattr(sys, name, self._streams[name])

    def _prepare_write(self, stream_name: str) -> None:
        other_name = _OTHER_STREAM_NAMES[stream_name]
        if (
            stream_name != self._last_stream_name
            or self._files[other_name].get_size() != self._queued_sizes[other_name]
        ):
            self._queue_all_text()
            self._last_stream_name = stream_name

    def _queue_progress_bar(self, bar_id: int, text: str, is_closed: bool) -> None:
        self._queue_all_text()
        content = {"id": bar_id, "text": text, "is_closed": is_closed}
        self._pending_steps.append(
            partial(self._batch.append, DisplayOutput(PROGRESS_BAR_TYPE, content))
        )
        self._send_throttled()

    def _queue_all_text(self) -> None:
        """Queues Python's last stream first, since it precedes anything unqueued in the other."""
        self._write_partial_lines()
        for name in self._last_stream_name, _OTHER_STREAM_NAMES[self._last_stream_name]:
            if (size := self._files[name].get_size()) != self._queued_sizes[name]:
                self._pending_steps.append(partial(self._files[name].send_new_text, size))
                self._queued_sizes[name] = size

    def _write_partial_lines(self) -> None:
        for stream in list(self._streams.values()):
            with suppress(ValueError, OSError):  # the cell has broken the stream
                io.TextIOWrapper.flush(stream)

    def _add_text(self, message: TextOutput) -> None:
        self._batch.append(message)
        if len(message.text) > _MAX_BATCHED_CHARACTERS:
            self._send_batch()

    def _send_batch(self) -> None:
        if self._batch:
            self._send(OutputBatch(self._batch))
            self._batch.clear()


class _OutputFile:
    """Reads one stream's file as it grows.

    Reads use `pread`, which leaves the position of `reader` free to hold the number of bytes that
    truncations have removed. The rank monitor shares that position, and reports it after a death.
    """

    def __init__(
        self, stream_name: str, reader: io.FileIO, send: Callable[[TextOutput], None]
    ) -> None:
        self._stream_name = stream_name
        self._reader = reader
        self._send = send
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._file_offset = self._released_bytes = 0
        self._sent_tail = b""
        # Every write asks for a size, and a seek costs a fraction of `fstat`.
        self.get_size = partial(io.FileIO(reader.name).seek, 0, os.SEEK_END)

    def send_new_text(self, stop_offset: int = sys.maxsize) -> None:
        """Sends the text that precedes `stop_offset` in the file."""
        if self._is_truncated():
            self._record_truncation()
        while (byte_count := min(_CHUNK_BYTES, stop_offset - self._file_offset)) > 0 and (
            data := os.pread(self._reader.fileno(), byte_count, self._file_offset)
        ):
            text = self._decoder.decode(data)
            partial_character, _ = self._decoder.getstate()
            next_offset = self._file_offset + len(data)
            end_offset = self._reader.tell() + next_offset - len(partial_character)
            self._send(TextOutput(self._stream_name, text, end_offset))
            self._file_offset, self._sent_tail = next_offset, data[-_COMPARED_BYTES:]
            self._release_sent_bytes()

    def _release_sent_bytes(self) -> None:
        """Punches a hole. A truncation would lose the bytes that are written concurrently."""
        stop_offset = (self._file_offset - _RETAINED_BYTES) // mmap.PAGESIZE * mmap.PAGESIZE
        if sys.platform == "linux" and (byte_count := stop_offset - self._released_bytes) > 0:
            with suppress(OSError, ValueError):  # no free descriptor, or a concurrent truncation
                fd = self._reader.fileno()
                with mmap.mmap(fd, byte_count, offset=self._released_bytes) as pages:
                    pages.madvise(mmap.MADV_REMOVE)
                self._released_bytes = stop_offset

    def _is_truncated(self) -> bool:
        """A shell's `> /dev/stderr` truncates the file, and may refill it beyond its old size."""
        size = len(self._sent_tail)
        return os.pread(self._reader.fileno(), size, self._file_offset - size) != self._sent_tail

    def _record_truncation(self) -> None:
        self._sent_tail = b""
        truncated_bytes, self._file_offset, self._released_bytes = self._file_offset, 0, 0
        self._reader.seek(truncated_bytes, os.SEEK_CUR)


class _Stream(io.TextIOWrapper):
    """Buffers only a partial line. A `BufferedWriter`'s lock could be held during a fork."""

    def __init__(
        self, fd: int, before_write: Callable[[], None], on_flush: Callable[[], None]
    ) -> None:
        raw = io.FileIO(fd, "w", closefd=False)
        super().__init__(raw, encoding="utf-8", errors="backslashreplace", line_buffering=True)
        self._before_write = before_write
        self._on_flush = on_flush

    def write(self, text: str, /) -> int:
        self._before_write()
        return super().write(text)

    def flush(self) -> None:
        super().flush()
        self._on_flush()

    def close(self) -> None:
        """Does nothing, since one cell must not disable the output of later ones."""
