"""Copies a client's process state to a supervisor process, which then acts as a kernel would."""

import os
import sys
from contextlib import suppress

from nbdist.daemon.launch import PARENT_PID_VARIABLE
from nbdist.daemon.lifecycle import ID_VARIABLE
from nbdist.protocol.service import ClientState
from nbdist.supervisor import failures
from nbdist.supervisor.kernel_state import ReloadCursor, record_reload
from nbdist.system.working_directory import get_working_directory

_OWN_VARIABLES = {ID_VARIABLE, PARENT_PID_VARIABLE}


def capture_client_state(reload_cursor: ReloadCursor) -> ClientState:
    return ClientState(
        get_working_directory(),
        list(map(str, sys.path)),
        os.environ.copy(),
        reload_cursor.pop_reloads(),
        failures.debug_command,
    )


def adopt_client_state(state: ClientState) -> None:
    if state.working_directory:
        with suppress(OSError):  # it has just been deleted
            os.chdir(state.working_directory)
    sys.path[:] = state.path
    changed_names = {name for name, _ in os.environ.copy().items() ^ state.environment.items()}
    for name in changed_names - _OWN_VARIABLES:
        if name in state.environment:
            os.environ[name] = state.environment[name]
        else:
            del os.environ[name]
    for target in state.reloads:
        record_reload(target)
    failures.debug_command = state.debug_command
