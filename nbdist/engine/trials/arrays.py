"""Protects the contents of NumPy arrays: a small one is copied, and a large one is read-only."""

import tempfile
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from typing import IO, Any

import numpy as np
import xxhash

from .records import CallbackRecord, Record

type Array = np.ndarray[Any, Any]

MAX_COPY_BYTES = 1 << 20
_MAX_TOTAL_COPY_BYTES = 8 << 20
_HASH_BLOCK_LENGTH = 1 << 16


class ArrayProtector(Record):
    """Makes a snapshot's large arrays read-only, and creates the backups of the others."""

    def __init__(self, cleanups: ExitStack) -> None:
        self.read_only_variables: dict[str, None] = {}
        self._cleanups = cleanups
        self._read_only_arrays: list[Array] = []
        self._copied_bytes = 0

    def add_array(self, array: Array, variable: str) -> list[Record]:
        """Returns the records that `array` needs besides this one."""
        if not _is_writeable(array):
            return []
        if array.nbytes <= min(MAX_COPY_BYTES, _MAX_TOTAL_COPY_BYTES - self._copied_bytes):
            self._copied_bytes += array.nbytes
        elif _can_become_writeable(array):
            self._read_only_arrays.append(array)
            self.read_only_variables[variable] = None
            return []
        return [self.create_backup(array)]

    def back_up_shared_arrays(self, columns: list[Array]) -> list[Record]:
        """For code that makes tensors of arrays, since torch ignores the flag `writeable`.

        Args:
            columns: pandas's read-only views of its data.
        """
        arrays = {id(array): array for array in self._read_only_arrays}
        arrays |= {id(c.base): c.base for c in columns if isinstance(c.base, np.ndarray)}
        return [
            self.create_backup(array)
            for array in arrays.values()
            if _is_writeable(array) and not (array.dtype.hasobject or isinstance(array, np.memmap))
        ]

    def create_backup(self, array: Array) -> Record:
        view = np.asarray(array).view()  # whose shape and flags a trial cannot change
        if view.dtype.hasobject:
            return CallbackRecord(restore=partial(np.copyto, view, view.copy()))
        return (
            _MemoryBackup(view) if view.nbytes <= MAX_COPY_BYTES else _FileBackup(view, self._file)
        )

    def protect_state(self) -> None:
        for array in self._read_only_arrays:
            array.setflags(write=False)

    def restore_state(self) -> None:
        # A view can become writeable only after its base.
        for array in sorted(self._read_only_arrays, key=lambda a: isinstance(a.base, np.ndarray)):
            array.setflags(write=True)

    @cached_property
    def _file(self) -> IO[bytes]:
        return self._cleanups.enter_context(tempfile.TemporaryFile())


class _MemoryBackup(Record):
    def __init__(self, array: Array) -> None:
        self._array = array
        self._bytes = array.tobytes()

    def restore_state(self) -> bool:
        array = self._array
        if is_changed := array.tobytes() != self._bytes:
            np.copyto(array, np.ndarray(array.shape, array.dtype, self._bytes))
        return is_changed


class _FileBackup(Record):
    """A copy in a file, so that a sweep does not double the memory that the data takes."""

    is_slow = True

    def __init__(self, array: Array, file: IO[bytes]) -> None:
        self._array = array
        self._file = file
        self._offset = file.seek(0, 2)
        np.save(file, array)
        self._checksum = self._compute_checksum()

    def restore_state(self) -> bool:
        if is_changed := self._compute_checksum() != self._checksum:
            self._file.seek(self._offset)
            np.copyto(self._array, np.load(self._file))
        return is_changed

    def _compute_checksum(self) -> int:
        """Of every item, since a write through a new tensor or `.data` leaves no other trace."""
        checksum = xxhash.xxh3_64()
        blocks = np.nditer(
            self._array, ["external_loop", "buffered"], buffersize=_HASH_BLOCK_LENGTH
        )
        for block in blocks:
            checksum.update(np.ascontiguousarray(block).view(np.uint8).data)
        return checksum.intdigest()


def _is_writeable(array: Array) -> bool:
    # The flag of a broadcast array issues a warning when it is read.
    is_broadcast = any(n > 1 and not s for n, s in zip(array.shape, array.strides, strict=True))
    return not is_broadcast and array.flags.writeable


def _can_become_writeable(array: Array) -> bool:
    """NumPy refuses that for memory whose owner it does not know, such as a tensor."""
    with suppress(ValueError):
        array.setflags(write=True)
        return True
    return False
