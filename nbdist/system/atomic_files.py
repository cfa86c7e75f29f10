"""Writes a file that other processes, also on other hosts, may be writing at the same time."""

import fcntl
import io
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


@contextmanager
def guard_write(destination: Any) -> Iterator[Any]:
    """Yields the path or file to write to, so that `destination` gets one writer's whole content.

    A path is replaced atomically, and only if the block succeeds. Where a replacement would differ
    visibly from a write, the file is overwritten under a lock.

    Args:
        destination: A path or a binary file. A device, a pipe, a buffer or anything that cannot be
            written is yielded unchanged.
    """
    if not isinstance(destination, str | os.PathLike):
        if _is_new_regular_file(destination):
            with _lock_and_truncate(destination):
                yield destination
        else:
            yield destination
    elif not _is_writable_file_path(path := os.fspath(destination)):
        yield destination
    elif _is_replaceable(path):
        with _replace_on_success(os.path.realpath(path)) as temporary_path:
            yield temporary_path
    else:
        with open(os.open(path, os.O_WRONLY), "wb") as file, _lock_and_truncate(file):
            yield file


def _is_new_regular_file(file: Any) -> bool:
    """Whether `file` is an unused result of `open(path, "wb")`."""
    return (
        isinstance(file, io.BufferedWriter | io.FileIO)
        and isinstance(getattr(file, "raw", file), io.FileIO)
        and isinstance(file.name, str | os.PathLike)
        and file.mode == "wb"
        and stat.S_ISREG(os.fstat(file.fileno()).st_mode)
        and file.tell() == 0
    )


def _is_writable_file_path(path: str) -> bool:
    if os.path.exists(path):
        return os.path.isfile(path) and os.access(path, os.W_OK)
    return bool(os.path.basename(path)) and _is_parent_writable(path)


def _is_parent_writable(path: str) -> bool:
    directory = os.path.dirname(os.path.realpath(path))
    return os.path.isdir(directory) and os.access(directory, os.W_OK | os.X_OK)


def _is_replaceable(path: str) -> bool:
    """False if a new inode would lose the owner, a hard link, a bind mount or an open handle."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return True
    return (
        _is_parent_writable(path)
        and status.st_uid == os.geteuid()
        and status.st_nlink <= 1
        and not _is_open(status)
        and not _is_mount_point(os.path.realpath(path))
    )


def _is_open(status: os.stat_result) -> bool:
    """Whether this process has a descriptor of the file, as `NamedTemporaryFile` does."""
    for name in os.listdir("/dev/fd"):
        with suppress(OSError):
            if os.path.samestat(os.fstat(int(name)), status):
                return True
    return False


def _is_mount_point(path: str) -> bool:
    """`os.path.ismount` compares devices, which also differ for an ordinary file on overlayfs."""
    with open("/proc/self/mountinfo", "rb") as mounts:
        escaped_path = os.fsencode(path).replace(b" ", rb"\040")
        return any(line.split(b" ")[4] == escaped_path for line in mounts)


@contextmanager
def _replace_on_success(path: str) -> Iterator[str]:
    """The temporary file has the final base name, which a format may record."""
    directory, base_name = os.path.split(path)
    with tempfile.TemporaryDirectory(prefix=".nbdist-", dir=directory) as temporary_directory:
        temporary_path = os.path.join(temporary_directory, base_name)
        yield temporary_path
        with suppress(OSError):  # the file is new, or the file system has no such attributes
            status = os.stat(path)
            os.chmod(temporary_path, stat.S_IMODE(status.st_mode))
            os.chown(temporary_path, -1, status.st_gid)
        os.replace(temporary_path, path)


@contextmanager
def _lock_and_truncate(file: Any) -> Iterator[None]:
    """The last holder of the lock writes after every other writer has opened and truncated."""
    with suppress(OSError):  # the file system has no locks
        fcntl.lockf(file, fcntl.LOCK_EX)
    try:
        file.truncate(0)
        yield
        file.flush()
    finally:
        with suppress(OSError):
            fcntl.lockf(file, fcntl.LOCK_UN)
