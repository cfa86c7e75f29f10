"""This user's named clusters on this host: a private directory with an entry for each.

A supervisor process holds a lock on its entry's directory from before it starts until it exits,
so an entry is stale exactly if that lock is free. Other versions of nbdist read these files and
locks: add fields to `ClusterEntry`, but rename none.
"""

import errno
import fcntl
import json
import os
import re
import socket
import stat
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields
from functools import cache
from pathlib import Path
from typing import Literal
lazy from importlib import metadata

from nbdist.engine.files import write_atomically
from nbdist.errors import ClusterError
from nbdist.system.directories import lock_directory

DIRECTORY_VARIABLE = "NBDIST_CLUSTER_DIRECTORY"
NOTICE_FILE = "notices"
"""In an entry's directory, the notices that no client had received when the cluster ended."""

# Unlike XDG_RUNTIME_DIR it outlasts a logout, and unlike a home directory it has sockets and locks.
_DEFAULT_PARENT = "/var/tmp"
_ENTRY_FILE = "entry.json"
_MAX_NAME_BYTES = 64
_MAX_SOCKET_PATH_BYTES = 103


@dataclass(frozen=True)
class ClusterEntry:
    """A detached cluster, as `list_clusters` returns it.

    Attributes:
        name: The name by which `attach_cluster` finds it.
        state: "starting", "idle", "busy", "stopping" or "ended".
        size: The number of ranks, or 0 while it starts.
        has_client: Whether a kernel or script is attached.
        pid: The id of its supervisor process.
        start_time: When it was started, in seconds since the epoch.
        idle_timeout: The number of hours with no job and no client after which it ends.
        working_directory: Where it was started.
        options: The options that it was started with, as text.
        version: The versions of nbdist and Python that it runs.
        id: Distinguishes it from other clusters that have had its name.
        unreported_failure: The message of a failed job that no client has shown.
        end_reason: Why it has ended, as a predicate.
        is_end_expected: Whether the user asked for that, or saw its start fail.
    """

    name: str
    state: Literal["starting", "idle", "busy", "stopping", "ended"] = "starting"
    size: int = 0
    has_client: bool = False
    pid: int = 0
    start_time: float = 0
    idle_timeout: float = 0
    working_directory: str = ""
    options: dict[str, str] = field(default_factory=dict)
    version: str = ""
    id: str = ""
    unreported_failure: str = ""
    end_reason: str = ""
    is_end_expected: bool = False

    @property
    def directory(self) -> Path:
        return get_registry_directory() / self.name

    @property
    def log_path(self) -> Path:
        """The file with the supervisor process's own output."""
        return self.directory / "log"

    @property
    def socket_path(self) -> str:
        path = str(self.directory / "socket")
        if len(os.fsencode(path)) > _MAX_SOCKET_PATH_BYTES:
            raise ClusterError(
                f"the socket path {path} exceeds {_MAX_SOCKET_PATH_BYTES} bytes; use a shorter "
                f"name, or set {DIRECTORY_VARIABLE} to a shorter path"
            )
        return path

    def read_notices(self) -> list[str]:
        """Returns the lines of `NOTICE_FILE`."""
        with suppress(OSError):
            return (self.directory / NOTICE_FILE).read_text(errors="replace").splitlines()
        return []

    def connect(self) -> socket.socket:
        """Returns a connection to the supervisor process, or raises OSError."""
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(self.socket_path)
        except BaseException:
            connection.close()
            raise
        return connection


def format_idle_hours(hours: float) -> str:
    return f"{hours:g} idle hour{'' if hours == 1 else 's'}"


def normalize_name(name: str) -> str:
    """Names ignore case and surrounding spaces, and need no quoting in a shell."""
    normalized = name.strip().lower()
    if not re.fullmatch(r"\w[\w.-]*", normalized) or len(normalized.encode()) > _MAX_NAME_BYTES:
        raise ValueError(
            f"name must be 1 to {_MAX_NAME_BYTES} letters, digits, '_', '-' or '.', and not begin "
            f"with the last two, as in 'resnet-50'; got {name!r}"
        )
    return normalized


@cache
def get_version() -> str:
    """Returns what a client and a supervisor process must share to exchange pickles.

    The digest distinguishes installations from git that have the same version number.
    """
    protocol_paths = sorted(Path(__file__).parent.with_name("protocol").glob("*.py"))
    digest = zlib.crc32(b"".join(path.read_bytes() for path in protocol_paths))
    python_version = f"{sys.version_info.major}.{sys.version_info.minor}"
    return f"nbdist {metadata.version('nbdist')}+{digest:08x} on Python {python_version}"


def get_registry_directory() -> Path:
    """Creates the directory if necessary, and checks that only this user can enter it."""
    directory = Path(_DEFAULT_PARENT, f"nbdist-{os.geteuid()}")
    if parent := os.environ.get(DIRECTORY_VARIABLE, "").strip():  # which hosts may share
        host_digest = zlib.crc32(socket.gethostname().encode())
        directory = Path(parent).expanduser().absolute() / f"{directory.name}-{host_digest:08x}"
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = directory.lstat()
        if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
            raise OSError(errno.EPERM, "it is a link, or belongs to another user")
        if status.st_mode & 0o077:
            directory.chmod(0o700)
    except OSError as error:
        raise ClusterError(
            f"cannot use {directory} for detached clusters: {error.strerror}. "
            f"Set {DIRECTORY_VARIABLE} to a directory of your own."
        ) from None
    return directory


def list_names() -> list[str]:
    return sorted(path.parent.name for path in get_registry_directory().glob(f"*/{_ENTRY_FILE}"))


def write_entry(entry: ClusterEntry, directory: Path) -> None:
    """The caller holds the lock on `directory`, or else that on the registry."""
    write_atomically(directory / _ENTRY_FILE, json.dumps(asdict(entry)))


def read_entry(name: str) -> ClusterEntry | None:
    try:
        values = json.loads((get_registry_directory() / name / _ENTRY_FILE).read_text())
    except FileNotFoundError:
        return None
    except ValueError:  # truncated by a crash of the host
        values = {}
    known_names = values.keys() & {known.name for known in fields(ClusterEntry)} - {"name"}
    return ClusterEntry(name, **{key: values[key] for key in known_names})


@contextmanager
def try_lock_entry(name: str) -> Iterator[int | None]:
    """Yields a descriptor with the entry's lock, or None if a supervisor process holds that.

    The block excludes all other callers, so that none mistakes this lock for a supervisor's.
    """
    registry_directory = get_registry_directory()
    with ExitStack() as cleanup:
        cleanup.callback(os.close, registry_lock := os.open(registry_directory, os.O_RDONLY))
        fcntl.flock(registry_lock, fcntl.LOCK_EX)
        # Closing alone would leave it locked, if another thread forks meanwhile.
        cleanup.callback(fcntl.flock, registry_lock, fcntl.LOCK_UN)
        (registry_directory / name).mkdir(mode=0o700, exist_ok=True)
        entry_lock = None
        with suppress(BlockingIOError):
            cleanup.callback(os.close, entry_lock := lock_directory(registry_directory / name))
        yield entry_lock
