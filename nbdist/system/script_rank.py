"""Identifies a script's rank, the process that an MPI launcher started, and ties it to that."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
lazy import ctypes

lazy import psutil

from .environment import get_launcher_size
from .mpi_library import build_library_variables, list_inherited_mpi_prefixes
lazy from .peer_watcher import LAUNCHER_NAMES

_PID_VARIABLE = "NBDIST_PARENT_RANK_PID"
_PR_SET_PDEATHSIG = 1

start_supervision: Callable[[], object]
"""A collective that starts deadlock detection. `nbdist.bootstrap` sets it."""
join_and_leave_world: Callable[[], object]
"""Tells the peers that this rank has finished. `nbdist.bootstrap` sets it."""


def register_process() -> None:
    """Records this process as a script's rank, unless it inherited the launcher's variables."""
    if get_launcher_size() > 1:
        os.environ.setdefault(_PID_VARIABLE, str(os.getpid()))
    if is_script_rank():
        exit_with_parent(True)
        if list_inherited_mpi_prefixes():
            _select_launcher_library()


def _select_launcher_library() -> None:
    """Points mpi4py to an inherited MPI if the launcher of this process belongs to it."""
    for ancestor in psutil.Process().parents():
        with suppress(psutil.Error):
            if ancestor.name().startswith(LAUNCHER_NAMES):
                os.environ.update(build_library_variables(ancestor.exe()))
                return


def is_script_rank() -> bool:
    """False in a rank's subprocess, and on a cluster's rank, which is a fork of its monitor."""
    return os.environ.get(_PID_VARIABLE) == str(os.getpid())


def exit_with_parent(enabled: bool) -> None:
    """Makes Linux kill this process when its parent dies. Not every launcher arranges that."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL if enabled else 0, 0, 0, 0)
