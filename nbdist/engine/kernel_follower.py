"""Applies the kernel's working directory, environment, `sys.path` and reloads on a rank."""

import difflib
import importlib
import os
import socket
import sys
from collections.abc import Mapping
from contextlib import suppress

from nbdist.errors import ClusterError
from nbdist.protocol.kernel_state import KernelState
from nbdist.system.working_directory import get_working_directory

from .user_modules import UserModules


class KernelFollower:
    """A three-way merge: a value follows the kernel unless the rank has changed it itself."""

    def __init__(self, modules: UserModules) -> None:
        self._modules = modules
        self._state: KernelState | None = None
        # The base of the merge: what the rank would have if it had changed nothing.
        self._base_directory = get_working_directory()
        self._kernel_directory = self._base_directory
        """The same directory by the kernel's name, which may be a symbolic link on this host."""
        self._base_path = sys.path.copy()
        self._base_variables: dict[str, str | None] = dict(os.environ)

    def set_state(self, state: KernelState | None) -> None:
        """None keeps the previous state."""
        self._state = state or self._state

    def apply_state(self, runs_user_code: bool) -> None:
        """Raises only if `runs_user_code`, so that variables can always be pulled."""
        if not (state := self._state):
            return
        self._merge_variables(state.variables)
        self._merge_path(state.path)
        try:
            self._merge_directory(state.working_directory)
        except OSError as error:
            if runs_user_code:
                raise ClusterError(
                    f"host {socket.gethostname()} lacks the kernel's working directory "
                    f"{state.working_directory} ({error.strerror}). "
                    "Create it on that host, or %cd to a directory that all hosts have."
                ) from None
        self._modules.apply_reloads(state.reloads)
        if runs_user_code:
            self._modules.raise_reload_error()

    def _merge_variables(self, variables: Mapping[str, str | None]) -> None:
        for name, value in variables.items():
            if (base_value := self._base_variables.get(name)) == value:
                continue
            if os.environ.get(name) not in (base_value, value):
                _print_conflict(f"value of {name}", "%env")
            elif value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
            self._base_variables[name] = value

    def _merge_path(self, path: list[str]) -> None:
        """Repeats the kernel's insertions and removals."""
        if (base := self._base_path) == path:
            return
        merged = sys.path.copy()
        edits = difflib.SequenceMatcher(None, base, path, autojunk=False).get_opcodes()
        for kind, start, end, new_start, new_end in edits:
            if kind == "equal":
                continue
            for entry in base[start:end]:
                with suppress(ValueError):
                    merged.remove(entry)
            successors = (merged.index(entry) for entry in base[end:] if entry in merged)
            index = next(successors, len(merged)) if start else 0
            merged[index:index] = path[new_start:new_end]
        sys.path[:], self._base_path = path if sys.path == base else merged, path
        importlib.invalidate_caches()

    def _merge_directory(self, directory: str | None) -> None:
        current = get_working_directory()
        if directory is None or (current and directory == self._kernel_directory):
            return
        if current in (None, self._base_directory, os.path.realpath(directory)):
            os.chdir(directory)
        else:
            _print_conflict("working directory", "%cd")
        self._base_directory, self._kernel_directory = os.path.realpath(directory), directory


def _print_conflict(subject: str, magic: str) -> None:
    print(
        f"This rank has set its own {subject}, and keeps it although the kernel's has changed. "
        f"To replace it, use {magic} in a %%distributed cell.",
        file=sys.stderr,
    )
