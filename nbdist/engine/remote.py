"""The entry point of a rank on another host than the kernel's, with no shared directory.

It validates the host, and then starts the rank with a `HeartbeatClient` in its monitor. The
launcher's channels are not encrypted, so they carry no secret: the heartbeat server's public key
goes to the monitor, and a digest of the monitor's password comes back.
"""

import os
import secrets
import shutil
import socket
import sys
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import nbdist
from nbdist.protocol.hosts import START_FAILURE_PREFIX, RemoteRankArguments, format_password_digest
from nbdist.system.cpus import count_usable_cpus
from nbdist.system.descriptors import reserve_descriptors
from nbdist.system.directories import lock_directory, require_free_space
from nbdist.system.environment import (
    HOST_ADDRESS_VARIABLE,
    get_launcher_local_placement,
    get_launcher_rank,
)
from nbdist.system.network import look_up_route

from .files import READY_FILE, RankFiles
from .heartbeat_client import HeartbeatClient
from .main import main


def compute_source_checksum() -> str:
    """Identifies this copy of nbdist. Messages may change while the version number does not."""
    paths = sorted(Path(nbdist.__file__).parent.rglob("*.py"))
    return f"{zlib.crc32(b''.join(map(Path.read_bytes, paths))):08x}"


def start_remote_rank(expected_checksum: str, arguments_json: str) -> None:
    """Runs a rank and its monitor until the cluster stops.

    Args:
        expected_checksum: The kernel's source checksum.
        arguments_json: `RemoteRankArguments`. It is decoded only if the checksum matches, since
            another version may have other fields.
    """
    if (checksum := compute_source_checksum()) != expected_checksum:
        _abort_start(
            f"it has a different version of nbdist in {Path(nbdist.__file__).parent} "
            f"(source checksum {checksum}, but the kernel's is {expected_checksum})"
        )
    arguments = RemoteRankArguments.from_json(arguments_json)
    try:
        os.chdir(arguments.working_directory)
    except OSError:
        _abort_start(
            f"it lacks the kernel's working directory {arguments.working_directory}. "
            "Create it on that host, or %cd to a directory that all hosts have"
        )
    kernel_address = _select_host_address(arguments.kernel_host)
    password = secrets.token_hex(32)
    os.write(1, f"{format_password_digest(password)}\n".encode())
    _, local_size = get_launcher_local_placement()
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, count_usable_cpus() // local_size)))
    os.environ.update(arguments.variables)
    _detach_from_launcher()
    try:
        reserve_descriptors(arguments.world_size)
        files = RankFiles(_create_monitor_directory(), get_launcher_rank() or 0)
    except OSError as error:
        _abort_start(str(error))
    client = HeartbeatClient(
        files, kernel_address, arguments.heartbeat_port, arguments.server_public_key, password
    )
    main(files.directory, arguments.world_size, client.monitor_rank)


def _abort_start(reason: str) -> NoReturn:
    os.write(2, f"{START_FAILURE_PREFIX} {socket.gethostname()}: {reason}\n".encode())
    sys.exit(1)


def _select_host_address(kernel_host: str) -> str:
    """Advertises the address that routes to `kernel_host`, and returns that host's IP address."""
    try:
        local_address, kernel_address = look_up_route(kernel_host)
    except OSError as error:
        _abort_start(
            f"it cannot reach the kernel's host {kernel_host} ({error}). "
            f"Set {HOST_ADDRESS_VARIABLE}"
        )
    is_kernel_host = local_address.startswith("127.")  # the other hosts reach it by its name
    os.environ[HOST_ADDRESS_VARIABLE] = kernel_host if is_kernel_host else local_address
    return kernel_address


def _detach_from_launcher() -> None:
    """Returns in a child process in a new session. The parent only waits for that child.

    When one host is lost, the launcher kills its children on all hosts. It then kills only the
    parent, and the monitor and the rank survive.
    """
    if child_pid := os.fork():
        os.waitpid(child_pid, 0)
        os._exit(0)
    os.setsid()


def _create_monitor_directory() -> Path:
    """Also removes the directories of killed monitors, which are the ones that are not locked."""
    prefix = f"nbdist-{socket.gethostname()}-monitor-"
    for ready_file in Path(tempfile.gettempdir()).glob(f"{prefix}*/{READY_FILE}"):
        with suppress(OSError):
            lock_directory(ready_file.parent)
            shutil.rmtree(ready_file.parent)
    require_free_space(tempfile.gettempdir())
    directory = Path(tempfile.mkdtemp(prefix=prefix))
    lock_directory(directory)  # until this process exits
    return directory
