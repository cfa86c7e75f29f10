"""A run's files on their way to the store, as a queue of operations on its directory.

The process that writes the run applies each operation at once. In any other, a `RunCursor` moves
the queue into its next delta, so the ranks need no common file system.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ..notices import post_notice

_MAX_UNDELIVERED_BYTES = 16 << 20
_MAX_UNSAVED_BYTES = 256 << 20
_OPERATION_OVERHEAD_BYTES = 256


class MediaFile(NamedTuple):
    """Creates a whole file. Here and below, paths are relative to the run's directory."""

    path: str
    data: bytes


class ArtifactChunk(NamedTuple):
    """Writes part of an artifact to its staging directory."""

    upload_id: str
    path: str
    """Within the staging directory."""
    offset: int
    data: bytes | None
    """None creates a directory."""


class ArtifactCommit(NamedTuple):
    """Moves an upload to `path` if it has `size` bytes, and removes its staging directory."""

    upload_id: str
    path: str | None = None
    size: int = 0


type FileOperation = MediaFile | ArtifactChunk | ArtifactCommit


class OperationWriter(Protocol):
    """`store.DirectoryWriter` implements it."""

    directory: Path

    def apply_operation(self, operation: FileOperation) -> None:
        """After an `OSError`, it may be called again with the same operation."""

    def copy_files(self, source: Path) -> None: ...


class RunFiles:
    """The files of one copy of a run. Any thread may call its methods.

    Args:
        directory: Where the run's writer keeps them, which may be on another host.
    """

    def __init__(self, directory: str | Path | None = None) -> None:
        self.directory = Path(directory) if directory else None
        self._writer: OperationWriter | None = None
        self._deliver_queue: Callable[[], None] | None = None
        self._queue: deque[FileOperation] = deque()
        self._queued_bytes = self._undelivered_bytes = 0
        self._previous_directories: list[Path] = []
        """In stores that the run has left, with files that are yet to be copied."""
        self._has_dropped_media = False
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return RunFiles, (self.directory and str(self.directory),)

    def set_writer(self, writer: OperationWriter) -> None:
        """Makes this process save the files, including those that are queued."""
        with self._lock, suppress(OSError):  # the saver tries again, and reports it
            if self._writer and self._writer.directory != writer.directory:
                self._previous_directories.append(self._writer.directory)
            self.directory, self._writer, self._deliver_queue = writer.directory, writer, None
            self.save_queue()

    def set_forwarding(self, directory: Path, deliver_queue: Callable[[], None]) -> None:
        """Leaves the queue to a cursor. `deliver_queue` returns once the writer has received it."""
        with self._lock:
            self.directory, self._writer, self._deliver_queue = directory, None, deliver_queue

    def add_operations(self, operations: Iterable[FileOperation]) -> None:
        with self._lock:
            for operation in operations:
                self._queue.append(operation)
                self._queued_bytes += (size := _measure_operation(operation))
                self._undelivered_bytes += size
                try:
                    self.save_queue()
                except OSError as error:
                    if self._queued_bytes > _MAX_UNSAVED_BYTES:
                        self._drop_last_operation(error)

    def pop_operations(self) -> list[FileOperation]:
        with self._lock:
            operations, self._queued_bytes = list(self._queue), 0
            self._queue.clear()
        return operations

    def save_queue(self) -> None:
        """Does nothing unless this process is the writer. Raises `OSError` at the first failure."""
        with self._lock:
            while self._writer and self._previous_directories:
                self._writer.copy_files(self._previous_directories[-1])
                self._previous_directories.pop()
            while self._writer and self._queue:
                self._writer.apply_operation(self._queue[0])
                self._queued_bytes -= _measure_operation(self._queue.popleft())

    def limit_backlog(self) -> None:
        """Waits for the writer if much may be in transit, so that no process accumulates it."""
        if self._undelivered_bytes > _MAX_UNDELIVERED_BYTES:
            self._deliver_operations()

    def find_file(self, *paths: str) -> Path | None:
        """Returns the first of `paths` that exists, once this process's operations are applied."""
        if not (found := self._find_existing_path(paths)):
            self._deliver_operations()
        return found or self._find_existing_path(paths)

    def find_queued_file(self, *paths: str) -> MediaFile | None:
        with self._lock:
            files = (operation for operation in self._queue if isinstance(operation, MediaFile))
            return next((file for file in files if file.path in paths), None)

    def _find_existing_path(self, paths: Iterable[str]) -> Path | None:
        candidates = (self.directory / path for path in paths) if self.directory else ()
        return next(filter(Path.exists, candidates), None)

    def _deliver_operations(self) -> None:
        byte_count = self._undelivered_bytes
        if byte_count and (deliver_queue := self._deliver_queue):
            deliver_queue()
        self._undelivered_bytes = max(self._undelivered_bytes - byte_count, 0)

    def _drop_last_operation(self, error: OSError) -> None:
        match self._queue[-1]:
            case MediaFile():
                self._queued_bytes -= _measure_operation(self._queue.pop())
                if not self._has_dropped_media:
                    self._has_dropped_media = True
                    post_notice(
                        f"nbdist holds {_MAX_UNSAVED_BYTES >> 20} MB of media that it cannot save "
                        f"({error}), and discards further media until it can."
                    )
            case ArtifactChunk(upload_id):  # whose commit then reports the loss
                others = [
                    operation
                    for operation in self._queue
                    if isinstance(operation, MediaFile) or operation.upload_id != upload_id
                ]
                self._queue = deque([ArtifactCommit(upload_id), *others])  # which frees its space
                self._queued_bytes = sum(map(_measure_operation, self._queue))


def _measure_operation(operation: FileOperation) -> int:
    return len(getattr(operation, "data", None) or b"") + _OPERATION_OVERHEAD_BYTES
