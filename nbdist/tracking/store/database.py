"""Opens SQLite files without locks, which NFS and Lustre often refuse.

A file's one writer uses a rollback journal, so a killed writer leaves the last committed state
recoverable. A reader opens the file as immutable, so it never rolls back a live writer's
transaction. A read that overlaps a save fails its checksums, and is repeated.
"""

import functools
import os
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from nbdist.errors import NbdistError

_READ_TIMEOUT_SECONDS = 20
_RETRY_INTERVAL_SECONDS = 0.02  # exceeds the resolution of modification times
_COMMIT_TIMEOUT_SECONDS = 1  # after which a journal is taken for a killed writer's
_PAGE_BYTES = 4096
_JOURNAL_SUFFIX = "-journal"
_READ_ERRORS = (OSError, sqlite3.Error, ValueError, LookupError, TypeError, MemoryError)


class _FileVersion(NamedTuple):
    inode: int
    size: int
    modification_time: float


class _Connection(sqlite3.Connection):
    """Closes itself when it is discarded, as a recovered copy is by its cache."""

    def __del__(self) -> None:
        with suppress(sqlite3.ProgrammingError):  # it was never opened
            self.close()


_idle_readers: list[sqlite3.Connection] = []
"""Attaching a file to one of these takes half as long as a new connection."""


def connect_writer(path: Path) -> sqlite3.Connection:
    """Only the file's one writer may call it, since it rolls back an unfinished transaction."""
    return _connect_database(_format_uri(path, "mode=rw"))


def get_journal_path(path: Path) -> Path:
    return Path(f"{path}{_JOURNAL_SUFFIX}")


def read_database[T](path: Path, read: Callable[[sqlite3.Connection], T]) -> T:
    """Returns the result of `read`, which must raise if the data is inconsistent.

    The file is the schema `run` of the connection that `read` gets.

    Raises:
        NbdistError: `read` failed although the file was not being written.
    """
    deadline = time.monotonic() + _READ_TIMEOUT_SECONDS
    while True:
        journal_version = _wait_for_commit(path)
        file_version = _get_file_version(path)
        try:
            if journal_version:
                return read(_recover_copy(path, file_version, journal_version))
            with _open_reader(path) as database:
                if file_version and is_truncated(file_version.size):
                    raise ValueError("the file is truncated")
                return read(database)
        except _READ_ERRORS as error:
            if file_version:
                time.sleep(_RETRY_INTERVAL_SECONDS)
            versions = _get_file_version(get_journal_path(path)), _get_file_version(path)
            if versions == (journal_version, file_version) or time.monotonic() > deadline:
                raise NbdistError(f"{path}: {error}") from error


def is_truncated(file_size: int) -> bool:
    """SQLite detects missing pages, but would read the missing end of one as zeros."""
    return file_size == 0 or file_size % _PAGE_BYTES != 0


def _format_uri(path: Path, options: str) -> str:
    return f"{path.absolute().as_uri()}?vfs=unix-none&{options}"


def _connect_database(uri: str = ":memory:") -> sqlite3.Connection:
    return sqlite3.connect(
        uri, isolation_level=None, check_same_thread=False, factory=_Connection, uri=True
    )


def _attach_file(database: sqlite3.Connection, path: Path) -> None:
    database.execute("ATTACH ? AS run", [_format_uri(path, "immutable=1&mode=ro")])


@contextmanager
def _open_reader(path: Path) -> Iterator[sqlite3.Connection]:
    try:
        database = _idle_readers.pop()
    except IndexError:
        database = _connect_database()
    try:
        _attach_file(database, path)
        yield database
        database.execute("DETACH run")
    except BaseException:
        database.close()
        raise
    _idle_readers.append(database)


def _get_file_version(path: Path | str) -> _FileVersion | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return _FileVersion(status.st_ino, status.st_size, status.st_mtime)


def _wait_for_commit(path: Path) -> _FileVersion | None:
    """Returns the version of the journal, if one remains."""
    journal_path, deadline = f"{path}{_JOURNAL_SUFFIX}", time.time() + _COMMIT_TIMEOUT_SECONDS
    while (version := _get_file_version(journal_path)) and time.time() < min(
        deadline, version.modification_time + _COMMIT_TIMEOUT_SECONDS
    ):
        time.sleep(_RETRY_INTERVAL_SECONDS)
    return version


@functools.lru_cache(maxsize=1)
def _recover_copy(path: Path, *_versions: _FileVersion | None) -> sqlite3.Connection:
    """Rolls back a temporary copy. It is cached, since each series is a separate read."""
    with tempfile.TemporaryDirectory() as directory:
        copy_path = shutil.copyfile(path, Path(directory, "run.sqlite"))
        # Second, so that it has the original of every changed page in the copy.
        shutil.copyfile(get_journal_path(path), get_journal_path(copy_path))
        with closing(connect_writer(copy_path)) as database:
            database.execute("PRAGMA user_version")
        _attach_file(reader := _connect_database(), copy_path)
        return reader
