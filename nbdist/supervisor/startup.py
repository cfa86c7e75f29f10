"""Launches a cluster's processes, and explains a failed start."""

import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import zmq

from nbdist.errors import ClusterError
from nbdist.system.directories import require_free_space
from nbdist.system.interrupts import InterruptGuard
from nbdist.system.rank_format import format_rank_statement, group_ranks_by_value

from .launchers.local import LocalProcesses
from .launchers.mpiexec import MPI_INSTALL_HINT
from .launchers.remote import RemoteProcesses
from .launchers.settings import Settings
from .launchers.slurm import Allocation
from .launchers.slurm_gpus import UNEQUAL_GPUS_REMEDY

_BASE_TIMEOUT_SECONDS = 60  # plus one second for each rank
_HINTS_BY_PATTERN = {
    "cannot load MPI library": f"mpi4py found no MPI library. {MPI_INSTALL_HINT}",
    "launcher not compatible|unsupported PMI|but MPI sees": (
        "The launcher does not match mpi4py's MPI library. "
        "Select the launcher with --mpiexec, or the library with the variable MPI4PY_LIBMPI."
    ),
    "No space left on device|Disk quota exceeded": (
        "Free space in the temporary directory, or set TMPDIR to another and restart the kernel."
    ),
    "Too many open files": (
        "Close files, start fewer ranks, or raise `ulimit -n` before starting Jupyter."
    ),
}


@contextmanager
def explain_system_errors() -> Iterator[None]:
    """Converts the operating system's errors during a start into a `ClusterError`."""
    try:
        yield
    except (OSError, zmq.ZMQError) as error:
        raise _create_start_error(str(error)) from error


def launch_processes(
    settings: Settings,
    previous: LocalProcesses | None,
    keep_previous: bool,
    interrupts: InterruptGuard,
) -> LocalProcesses:
    """Starts the launcher and the controller, without waiting for the ranks.

    Args:
        settings: How many ranks to start, and where.
        previous: The processes being replaced, whose Slurm allocation is reused if possible.
        keep_previous: Whether that allocation must not be cancelled to free its nodes.
        interrupts: Cancels the wait for an allocation.
    """
    if not settings.slurm:
        return RemoteProcesses(settings, None) if settings.hosts else LocalProcesses(settings)
    require_free_space(tempfile.gettempdir())  # for salloc's output
    request_allocation = partial(Allocation, settings.slurm, settings.size, interrupts)
    if not (isinstance(previous, RemoteProcesses) and (old_allocation := previous.allocation)):
        return RemoteProcesses(settings, request_allocation())
    lost_hosts = previous.list_lost_hosts()
    if not old_allocation.allows_overlap:
        if keep_previous:
            raise ClusterError(
                "the Slurm job's nodes have unequal numbers of GPUs, so new ranks cannot start "
                f"beside the current ones. {UNEQUAL_GPUS_REMEDY}, or pull the variables and "
                "restart without keep."
            )
        previous.shut_down_monitors()
    if not lost_hosts and old_allocation.try_acquire(settings.size):
        return RemoteProcesses(settings, old_allocation)
    cancel_unless_needed = partial(old_allocation.cancel_unless_needed, keep_previous)
    try:
        # Excludes the lost hosts, which Slurm may take minutes to notice.
        allocation = request_allocation(cancel_unless_needed, lost_hosts)
    except ClusterError:
        if not lost_hosts:
            raise
        allocation = request_allocation(cancel_unless_needed)
    return RemoteProcesses(settings, allocation)


class StartupMonitor:
    """Detects that a starting cluster has failed, has timed out or has been interrupted."""

    def __init__(
        self, settings: Settings, processes: LocalProcesses, interrupts: InterruptGuard
    ) -> None:
        self._settings = settings
        self._processes = processes
        self._interrupts = interrupts
        self._timeout_seconds = _BASE_TIMEOUT_SECONDS + settings.size
        self._deadline = time.monotonic() + self._timeout_seconds

    def raise_if_interrupted(self) -> None:
        self._interrupts.raise_if_interrupted()

    def raise_if_failed(self) -> None:
        self.raise_if_interrupted()
        if not (cause := self._describe_failure()):
            return
        log = self._processes.read_log_tail()
        message = f"{cause}. The launcher was {self._settings.mpiexec}"
        message += f", and its output was:\n{log}" if log else ", and it wrote no output."
        raise _create_start_error(message)

    def _describe_failure(self) -> str:
        ranks_by_exit = group_ranks_by_value(self._processes.describe_rank_exits())
        cause = self._processes.describe_start_failure() or ", and ".join(
            format_rank_statement(ranks, text) for text, ranks in ranks_by_exit.items()
        )
        if not cause and time.monotonic() > self._deadline:
            return f"the ranks did not answer within {self._timeout_seconds} s"
        return cause


def _create_start_error(cause: str) -> ClusterError:
    hints = [hint for pattern, hint in _HINTS_BY_PATTERN.items() if re.search(pattern, cause)]
    return ClusterError("\n".join([f"the cluster did not start: {cause}", *hints]))
