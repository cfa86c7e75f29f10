"""Private temporary directories, which must survive a cleanup of TMPDIR while they are in use."""

import errno
import fcntl
import os
import shutil
from pathlib import Path

_MIN_FREE_BYTES = 2**17  # for entry scripts, connection files and a failure's log


def require_free_space(directory: str) -> None:
    """Raises OSError if `directory` is full, where a starting process could not log the cause."""
    if shutil.disk_usage(directory).free < _MIN_FREE_BYTES:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), directory)


def lock_directory(directory: Path) -> int:
    """Returns a descriptor that holds an exclusive lock. systemd-tmpfiles skips such a directory.

    Raises:
        OSError: Another process holds the lock.
    """
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def restore_directory(directory: Path) -> None:
    """Recreates the private `directory` if a cleanup has removed it."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    if directory.lstat().st_uid != os.geteuid():
        raise PermissionError(f"another user has replaced {directory}; restart the cluster")
