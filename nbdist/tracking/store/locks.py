"""Shows a save to ordinary SQLite connections, which would else roll back its journal.

The byte ranges are those of https://sqlite.org/lockingv3.html. The locks belong to an open file
description, so they also hold against a connection in the writer's own process.
"""

import fcntl
import os
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_F_OFD_SETLK = 37  # absent from `fcntl` in a Python that was built with old Linux headers
_PENDING_AND_RESERVED_RANGE = 0x4000_0000, 2  # start and length, in bytes
_SHARED_RANGE = 0x4000_0002, 510
_WHOLE_FILE_RANGE = 0, 0
_MAX_ATTEMPT_COUNT = 100
_RETRY_INTERVAL_SECONDS = 0.002


@contextmanager
def hold_pending_lock(path: Path) -> Iterator[None]:
    """Holds SQLite's PENDING lock if it is granted, and else continues without it.

    It makes new queries wait. Unlike EXCLUSIVE, it does not let an open cursor prevent a save.
    """
    descriptor = os.open(path, os.O_RDWR)
    try:
        _set_lock(descriptor, fcntl.F_RDLCK, _SHARED_RANGE)
        _set_lock(descriptor, fcntl.F_WRLCK, _PENDING_AND_RESERVED_RANGE)
        yield
    finally:
        _set_lock(descriptor, fcntl.F_UNLCK, _WHOLE_FILE_RANGE)  # a fork may share the description
        os.close(descriptor)


def _set_lock(descriptor: int, lock_type: int, byte_range: tuple[int, int]) -> None:
    request = struct.pack("hhqqi4x", lock_type, os.SEEK_SET, *byte_range, 0)  # struct flock
    with suppress(OSError):  # the file system refuses locks
        for _ in range(_MAX_ATTEMPT_COUNT):
            with suppress(BlockingIOError):  # a connection holds a conflicting lock
                fcntl.fcntl(descriptor, _F_OFD_SETLK, request)
                return
            time.sleep(_RETRY_INTERVAL_SECONDS)
