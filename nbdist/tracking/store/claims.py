"""The exclusive right to take over or delete a run's file, without file locks.

A claim is a symbolic link, whose creation is atomic on NFS too, and whose target names a process.
Only a live process's claim is removed. A dead one's stays, and the next number is used instead, so
that no two processes can both replace it.
"""

import itertools
import json
import os
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from nbdist.errors import NbdistError

from ..run import Run, WriterProcess
from .reader import has_process_exited

HEARTBEAT_INTERVAL_SECONDS = 30
"""At which a writer renews the modification time of an open run's file."""
_HEARTBEAT_TIMEOUT_SECONDS = 300


class RunBusyError(NbdistError):
    """Another process is resuming or deleting the run."""


class RunOpenError(NbdistError):
    """A live process writes the run."""


def acquire_claim(path: Path) -> float:
    """Returns the claim's time, for `release_claim`."""
    claimant = WriterProcess(socket.gethostname(), os.getpid(), time.time())
    links = _iterate_links(path)
    link = next(links)
    while True:
        with suppress(FileExistsError):
            link.symlink_to(json.dumps(claimant))
            return claimant.open_time
        if holder := _read_holder(link):
            if _is_alive(holder, holder.open_time):
                raise RunBusyError(
                    f"the run {path.stem} is being resumed or deleted by "
                    f"{_describe_process(holder)}"
                )
            if holder == _read_holder(link):  # or it has released the claim, and then exited
                link = next(links)


def release_claim(path: Path, claim_time: float) -> None:
    """Any process may call it, such as the writer on whose behalf a rank has claimed the run."""
    for link in _iterate_links(path):
        if not (holder := _read_holder(link)):
            return
        if holder.open_time == claim_time:
            link.unlink(missing_ok=True)


def remove_claims(path: Path) -> None:
    """Once the file has been deleted."""
    for link in list(itertools.takewhile(Path.is_symlink, _iterate_links(path))):
        link.unlink(missing_ok=True)


def find_live_writer(stored_run: Run, path: Path) -> WriterProcess | None:
    """Unlike the run's status, it also notices the end of a process on another host."""
    writer = stored_run.writer_process if stored_run.status == "running" else None
    return writer if writer and _is_alive(writer, path.stat().st_mtime) else None


def require_no_writer(stored_run: Run, path: Path) -> None:
    if writer := find_live_writer(stored_run, path):
        remote_advice = (
            f" If that process is gone, try again {_HEARTBEAT_TIMEOUT_SECONDS} s after its end."
        )
        raise RunOpenError(
            f"the run {stored_run.name!r} ({stored_run.id}) is being written by "
            f"{_describe_process(writer)}. End it there first, with nbdist.end_run() or by "
            "stopping that cell or process."
            f"{remote_advice * (writer.host != socket.gethostname())}"
        )


def _iterate_links(path: Path) -> Iterator[Path]:
    return (path.with_name(f".{path.stem}.claim-{number}") for number in itertools.count())


def _read_holder(link: Path) -> WriterProcess | None:
    with suppress(FileNotFoundError):
        return WriterProcess(*json.loads(os.readlink(link)))
    return None


def _is_alive(process: WriterProcess, heartbeat_time: float) -> bool:
    if process.host == socket.gethostname():
        return not has_process_exited(process)
    return time.time() < heartbeat_time + _HEARTBEAT_TIMEOUT_SECONDS


def _describe_process(process: WriterProcess) -> str:
    return f"process {process.pid} on host {process.host}"
