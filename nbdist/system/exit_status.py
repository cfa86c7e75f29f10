"""Observes how a script ends, and makes its MPI job fail on errors that the launcher misses."""

import os
import signal
import sys
import threading
from contextlib import suppress

from . import script_rank
from .environment import get_launcher_local_placement, get_launcher_size, is_srun_task

PARENT_RANK_VARIABLE = "NBDIST_PARENT_RANK"
"""Set once a rank has joined the world. Tells a subprocess to ignore the launcher's variables."""

failed_at_exit = False
"""Set where an exception would not change the exit status: in an atexit handler or a thread."""
exit_error: BaseException | None = None
"""The exception that ended the main thread. Unlike `sys.last_exc`, it may be a `SystemExit`."""

_MONITORING_TOOL_ID = 4  # reserved for no kind of tool


def watch_main_thread() -> None:
    """Sets `exit_error` when the outermost frame unwinds. No other frame is instrumented."""

    def record_error(_code: object, _offset: int, error: BaseException) -> None:
        global exit_error
        exit_error = error

    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame and frame.f_back:
        frame = frame.f_back
    if frame:
        event = sys.monitoring.events.PY_UNWIND
        with suppress(ValueError):  # another tool has the id
            sys.monitoring.use_tool_id(_MONITORING_TOOL_ID, "nbdist")
            sys.monitoring.register_callback(_MONITORING_TOOL_ID, event, record_error)
            sys.monitoring.set_local_events(_MONITORING_TOOL_ID, frame.f_code, event)


def is_success(error: BaseException | None) -> bool:
    """Whether a program that ends with `error` has exit status 0."""
    return error is None or (isinstance(error, SystemExit) and error.code in (None, 0))


def exit_if_failed() -> None:
    """An atexit handler. It is registered first, so that it runs after nbdist's others."""
    has_not_joined = get_launcher_size() > 1 and PARENT_RANK_VARIABLE not in os.environ
    if failed_at_exit:
        sys.stdout.flush()
        os._exit(1)
    if has_not_joined and hasattr(sys, "last_exc"):
        # The peers would block in MPI_Init indefinitely. MPICH's launchers ignore a process that
        # exits without having used MPI, but abort the job if it is killed by a signal.
        sys.stdout.flush()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
    if has_not_joined and script_rank.is_script_rank() and _is_exit_invisible_to_peers():
        script_rank.join_and_leave_world()


def _is_exit_invisible_to_peers() -> bool:
    """`peer_watcher` sees only mpiexec's ranks on its host, and not one in `MPI_Finalize`."""
    if mpi := sys.modules.get("mpi4py.MPI"):
        return bool(mpi.Is_initialized() and not mpi.Is_finalized())
    return is_srun_task() or get_launcher_local_placement()[1] < get_launcher_size()
