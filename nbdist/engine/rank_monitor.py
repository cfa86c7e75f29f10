"""The rank monitor: a small parent process of each rank, which records how the rank ended.

mpiexec kills every rank when one of its children exits. Its children are therefore monitors, which
outlive their ranks, so that the other ranks keep their variables when one dies.
"""

import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from io import FileIO

from nbdist.protocol.hosts import OutputTail, RankExit
from nbdist.system.oom_kills import OomWatcher, read_memory_limit

from .exit_channel import ExitSender
from .files import RankFiles

type HeartbeatLoop = Callable[[int, Callable[[], RankExit | None]], None]
"""Takes a remote rank's pid and a getter of its exit, and returns when its monitor must exit."""

_PR_SET_CHILD_SUBREAPER = 36
_OUTPUT_TAIL_BYTES = 4000
_MAXRSS_UNIT_BYTES = 1024 if sys.platform == "linux" else 1
_LAUNCHER_POLL_SECONDS = 0.5
_SEND_RETRY_SECONDS = 0.02


def fork_rank(
    files: RankFiles, outputs: Iterable[FileIO], heartbeat_loop: HeartbeatLoop | None
) -> None:
    """Returns only in a new child process, the rank. The calling process becomes its monitor.

    Args:
        files: The rank's files.
        outputs: Readers of the rank's output files. Both processes share their positions, in
            which the rank stores `OutputTail.truncated_bytes`.
        heartbeat_loop: Runs in the monitor, and both processes end when it returns. If None, they
            end when the launcher does.
    """
    launcher_pid = os.getppid()
    rank_pid = os.fork()
    if rank_pid == 0:
        os.setpgid(0, 0)  # so that an interrupt reaches its subprocesses, and no other process
        return
    if sys.platform == "linux":  # adopt the rank's orphans, so that they stay in our process tree
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    reaper = _Reaper(rank_pid, outputs)
    reaper.start()
    try:
        if heartbeat_loop:
            heartbeat_loop(rank_pid, lambda: reaper.rank_exit)
        else:
            _monitor_local_rank(files, reaper, launcher_pid)
    finally:
        with suppress(ProcessLookupError):
            if reaper.is_alive():
                os.killpg(rank_pid, signal.SIGKILL)
        os._exit(0 if heartbeat_loop else 1)


def read_output_tail(output: FileIO) -> OutputTail:
    file_size = os.fstat(output.fileno()).st_size
    tail_size = min(file_size, _OUTPUT_TAIL_BYTES)
    data = os.pread(output.fileno(), tail_size, file_size - tail_size)
    return OutputTail(output.tell(), file_size, data.decode("latin-1"))


class _Reaper(threading.Thread):
    """Reaps children until none is left, and records the exit of the rank."""

    def __init__(self, rank_pid: int, outputs: Iterable[FileIO]) -> None:
        super().__init__()
        self.rank_exit: RankExit | None = None
        self.has_rank_exited = threading.Event()
        self._rank_pid = rank_pid
        self._outputs = outputs
        self._oom_watcher = OomWatcher()

    def run(self) -> None:
        threading.Thread(target=self._oom_watcher.poll_counter, daemon=True).start()
        with suppress(ChildProcessError):
            while True:
                pid, wait_status, usage = os.wait3(0)
                if pid == self._rank_pid:
                    self.rank_exit = RankExit(
                        os.waitstatus_to_exitcode(wait_status),
                        [read_output_tail(output) for output in self._outputs],
                        peak_memory=usage.ru_maxrss * _MAXRSS_UNIT_BYTES,
                        has_oom_kill=self._oom_watcher.has_recent_kill(),
                        memory_limit=read_memory_limit(),
                    )
                    self.has_rank_exited.set()


def _monitor_local_rank(files: RankFiles, reaper: _Reaper, launcher_pid: int) -> None:
    """Sends the rank's exit to the kernel, and returns when the launcher has ended."""
    sender, is_sent = ExitSender(files.directory), False
    while os.getppid() == launcher_pid:
        if not reaper.rank_exit:
            reaper.has_rank_exited.wait(_LAUNCHER_POLL_SECONDS)
        else:
            is_sent = is_sent or sender.try_send_exit(files.rank, reaper.rank_exit)
            time.sleep(_LAUNCHER_POLL_SECONDS if is_sent else _SEND_RETRY_SECONDS)
