"""Captures the kernel's working directory, environment, `sys.path` and reloads for the ranks."""

import functools
import itertools
import sys
from collections.abc import Sequence

import psutil

from nbdist.compat.ipython_autoreload import call_before_autoreload
from nbdist.compat.os_environment import get_environment_snapshot
from nbdist.protocol.kernel_state import KernelState, Reimport, ReloadTarget
from nbdist.system.environment import HOST_ADDRESS_VARIABLE, build_torchrun_variables
from nbdist.system.import_events import call_before_imports
from nbdist.system.working_directory import get_working_directory

from .launchers.settings import Settings

# A rank gets its own values of these at its start, whichever ones the kernel has.
_RANK_VARIABLES = {
    *build_torchrun_variables(0, [[0]]),
    *("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    HOST_ADDRESS_VARIABLE,
}

startup_environment = psutil.Process().environ()
"""The variables with which the kernel started. A supervisor process assigns its first client's."""

_sequence_numbers = itertools.count()
_reloads: dict[ReloadTarget, int] = {}


class KernelStateTracker:
    """Knows which `KernelState` each rank has. Create it just before the ranks are launched."""

    def __init__(self, settings: Settings) -> None:
        _start_recording_reloads()
        self._settings = settings
        self._first_sequence_number = next(_sequence_numbers)
        self._kernel_environment = get_environment_snapshot()
        self._rank_environment = settings.build_environment()
        self._changed_variables: dict[str, str | None] = {}
        if settings.hosts:  # over ssh, Open MPI does not forward the launcher's variables
            modified = dict(self._kernel_environment.items() - startup_environment.items())
            names = modified.keys() & self._rank_environment.keys() - _RANK_VARIABLES
            self._changed_variables = {name: self._rank_environment[name] for name in names}
        self._state_by_rank: dict[int, KernelState | None] = {}

    def capture_state(self, ranks: Sequence[int]) -> KernelState | None:
        """Returns the current state, or None if all of `ranks` have it."""
        self._record_changed_variables()
        reloads = _get_reloads_after(self._first_sequence_number)
        path = list(map(str, sys.path))
        state = KernelState(get_working_directory(), path, self._changed_variables, reloads)
        return None if all(self._state_by_rank.get(rank) == state for rank in ranks) else state

    def mark_state_sent(self, state: KernelState | None, ranks: Sequence[int]) -> None:
        if state:
            self._state_by_rank |= dict.fromkeys(ranks, state)

    def _record_changed_variables(self) -> None:
        """Compares launch environments, so that a rank gets what a restart would give it."""
        if (kernel_environment := get_environment_snapshot()) == self._kernel_environment:
            return
        old, new = self._rank_environment, self._settings.build_environment()
        names = {name for name, _ in old.items() ^ new.items()} - _RANK_VARIABLES
        self._changed_variables = self._changed_variables | {name: new.get(name) for name in names}
        self._kernel_environment, self._rank_environment = kernel_environment, new


class ReloadCursor:
    """Reads this process's reloads from now on, for a supervisor in another process."""

    def __init__(self) -> None:
        _start_recording_reloads()
        self._sequence_number = next(_sequence_numbers)

    def pop_reloads(self) -> list[ReloadTarget]:
        """Returns those since the previous call, oldest first."""
        start, self._sequence_number = self._sequence_number, next(_sequence_numbers)
        reloads = _get_reloads_after(start)
        return sorted(reloads, key=reloads.__getitem__)


def record_reload(target: ReloadTarget) -> None:
    """Makes the ranks repeat a reload at the start of their next job."""
    _reloads[target] = next(_sequence_numbers)


def _get_reloads_after(start: int) -> dict[ReloadTarget, int]:
    return {target: number for target, number in _reloads.copy().items() if number > start}


@functools.cache
def _start_recording_reloads() -> None:
    imported_names = set(sys.modules)

    def record_import(name: str, is_reload: bool) -> None:
        if is_reload or name in imported_names:
            record_reload(name if is_reload else Reimport(name))
        imported_names.add(name)

    call_before_imports(record_import)
    call_before_autoreload(record_reload)
