"""Lists and kills the processes that nbdist started, including their descendants."""

import os
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import filterfalse

import psutil

_KILL_TIMEOUT_SECONDS = 5
_MAX_LISTING_COUNT = 10  # another user's process cannot be suspended, and may keep forking
_RESOURCE_TRACKER_TIMEOUT_SECONDS = 2


def list_process_trees(roots: Iterable[psutil.Process]) -> list[psutil.Process]:
    """Returns each root that still exists, followed by its descendants."""
    processes = []
    for root in roots:
        with suppress(psutil.NoSuchProcess):
            processes += [root, *root.children(recursive=True)]
    return processes


def suspend_process_trees(roots: Collection[psutil.Process]) -> list[psutil.Process]:
    """Like `list_process_trees`, but no process can fork before `kill_processes` ends it."""
    processes: list[psutil.Process] = []
    for _ in range(_MAX_LISTING_COUNT):
        if not (new_processes := set(list_process_trees(roots)).difference(processes)):
            break
        processes += new_processes
        for process in filterfalse(_is_resource_tracker, new_processes):
            with suppress(psutil.Error):
                process.suspend()
    return processes


def list_session_processes(leaders: Iterable[psutil.Process]) -> list[psutil.Process]:
    """Returns the processes in the sessions of `leaders`, which include their orphans."""
    # A session's id is not reused as a pid while the session has a member.
    session_ids = {
        leader.pid for leader in leaders if leader.is_running() or not psutil.pid_exists(leader.pid)
    }
    processes = []
    for pid in psutil.pids():
        with suppress(OSError, psutil.NoSuchProcess):
            if os.getsid(pid) in session_ids:
                processes.append(psutil.Process(pid))
    return processes


def kill_processes(processes: list[psutil.Process]) -> None:
    """Sends SIGKILL, and waits until the processes have exited. Does not reap them.

    A resource tracker of `multiprocessing` comes last: once the others have exited, it removes
    their semaphores from /dev/shm.
    """
    trackers = list(filter(_is_resource_tracker, processes))
    _kill_and_wait([process for process in processes if process not in trackers])
    _wait_for_exits(trackers, _RESOURCE_TRACKER_TIMEOUT_SECONDS)
    _kill_and_wait(trackers)


def _is_resource_tracker(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return "from multiprocessing.resource_tracker import" in " ".join(process.cmdline())
    return False


def _kill_and_wait(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):  # psutil checks that the pid has not been reused
            process.kill()
    _wait_for_exits(processes, _KILL_TIMEOUT_SECONDS)


def _wait_for_exits(processes: list[psutil.Process], timeout_seconds: float) -> None:
    deadline = time.monotonic() + timeout_seconds
    for process in processes:
        with suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.002)
