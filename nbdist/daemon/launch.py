"""Starts the supervisor process of a detached cluster, and waits until it is ready."""

import math
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack

import psutil

from nbdist.errors import ClusterError
from nbdist.system.interrupts import InterruptGuard
from nbdist.system.working_directory import require_working_directory

from .lifecycle import (
    ID_VARIABLE,
    POLL_SECONDS,
    describe_end,
    refresh_cluster,
    refresh_entry,
    require_same_version,
    stop_daemon,
)
from .registry import (
    NOTICE_FILE,
    ClusterEntry,
    get_version,
    normalize_name,
    try_lock_entry,
    write_entry,
)
from .server import Service

DEFAULT_IDLE_TIMEOUT_HOURS = 24.0

_MAX_ATTEMPTS = 3
# The first process exits at once, so that the second is no descendant of the client.
_BOOTSTRAP_CODE = """\
import os, pickle, sys
if os.fork(): os._exit(0)
sys.path[:], environment = pickle.load(sys.stdin.buffer)
os.environ.clear(); os.environ.update(environment)
from nbdist.daemon.server import main
main(*pickle.load(sys.stdin.buffer))"""
PARENT_PID_VARIABLE = "JPY_PARENT_PID"  # ipykernel exits when that process does


def start_daemon(
    name: str,
    create_service: Callable[[], Service],
    idle_timeout_hours: float | None = None,
    options: Mapping[str, str] = frozendict(),
) -> tuple[ClusterEntry, bool]:
    """Starts the cluster `name` unless it is running. Returns it, and whether it is new.

    Args:
        name: The name as the user typed it.
        create_service: Is pickled, and called in the new process to start the ranks.
        idle_timeout_hours: None selects the default.
        options: Stored in the entry, for later clients to compare theirs with.
    """
    if idle_timeout_hours is not None and not idle_timeout_hours > 0:
        raise ValueError(
            f"idle_timeout must be a positive number of hours, or {math.inf} for none; "
            f"got {idle_timeout_hours}"
        )
    entry = ClusterEntry(
        normalize_name(name),
        start_time=time.time(),
        idle_timeout=idle_timeout_hours or DEFAULT_IDLE_TIMEOUT_HOURS,
        working_directory=require_working_directory(),
        options=dict(options),
        version=get_version(),
        id=f"{os.getpid()}-{time.time_ns()}",
    )
    entry.socket_path  # noqa: B018  # raises if it is too long
    for _ in range(_MAX_ATTEMPTS):  # another client may take the name at any time
        previous = refresh_entry(entry.name)
        if previous and previous.state == "stopping":
            stop_daemon(previous)
        elif previous and previous.state != "ended":
            return wait_until_ready(previous), False
        elif previous and not previous.is_end_expected:
            print(f"This is a new cluster, since {describe_end(previous)}", file=sys.stderr)
        with ExitStack() as cleanup:
            with InterruptGuard():
                if not _try_spawn(entry, create_service):
                    continue
                cleanup.callback(stop_daemon, entry)
            entry = wait_until_ready(entry)
            cleanup.pop_all()
            return entry, True
    raise ClusterError(f"another process has locked {entry.directory}; use another name")


def wait_until_ready(entry: ClusterEntry) -> ClusterEntry:
    """Prints what a starting cluster prints. Raises `ClusterError` if no client can attach."""
    require_same_version(entry)
    printed_length = 0
    while not (entry.size or entry.end_reason):
        time.sleep(POLL_SECONDS)
        entry = refresh_cluster(entry)
        output = entry.log_path.read_text(errors="replace")
        print(output[printed_length:], end="", flush=True)
        printed_length = len(output)
    if entry.end_reason:
        raise ClusterError(describe_end(entry))
    return entry


def _try_spawn(entry: ClusterEntry, create_service: Callable[[], Service]) -> bool:
    """Returns False if another supervisor process has the name."""
    # The process begins as this one did, and then makes the same changes. The launchers tell those
    # from the initial variables, and `execve` would refuse a large one.
    initial_environment = _adapt_environment(psutil.Process().environ(), entry)
    state = list(map(str, sys.path)), _adapt_environment(os.environ, entry)
    try:
        with try_lock_entry(entry.name) as lock:
            if lock is None:
                return False
            (entry.directory / NOTICE_FILE).unlink(missing_ok=True)
            with open(entry.log_path, "wb") as log, tempfile.TemporaryFile() as arguments:
                pickle.dump(state, arguments)
                pickle.dump((entry, lock, create_service), arguments)
                arguments.seek(0)
                write_entry(entry, entry.directory)
                subprocess.run(
                    [sys.executable, "-u", "-P", "-c", _BOOTSTRAP_CODE],
                    env=initial_environment,
                    stdin=arguments,
                    stdout=log,
                    stderr=log,
                    pass_fds=[lock],
                    start_new_session=True,
                    check=False,  # a failure leaves a stale entry, and its cause in the log
                )
    except OSError as error:
        raise ClusterError(f"the cluster {entry.name!r} did not start: {error}") from error
    return True


def _adapt_environment(environment: Mapping[str, str], entry: ClusterEntry) -> dict[str, str]:
    kept = {name: value for name, value in environment.items() if name != PARENT_PID_VARIABLE}
    return kept | {ID_VARIABLE: entry.id}
