"""Names the hosts whose copy of a module differs from the kernel's."""

import os
from collections.abc import Iterable
from importlib.machinery import PathFinder
from pathlib import Path

from nbdist.protocol.kernel_state import TORCH_MODULES, ModuleCopy, compute_checksum

_TORCH_KEY = "the torch package"


class ModuleCopyChecker:
    """Compares the modules that ranks report with the files on this host.

    A user's module is named in every job until it matches. torch is named once for each host,
    since a login node may have another build on purpose.
    """

    def __init__(self) -> None:
        self._notices: dict[tuple[str, str], str] = {}
        """By host and module name."""
        self._shown: set[tuple[str, str]] = set()
        self._unconfirmed: set[tuple[str, str]] = set()
        """Earlier differences that the current job's reloads may remove."""

    def compare_copies(self, host: str, copies: Iterable[ModuleCopy]) -> None:
        for name, path, checksum in copies:
            local_path = path if os.path.isfile(path) else _find_module_file(name)
            try:
                if not local_path or compute_checksum(Path(local_path).read_bytes()) == checksum:
                    self._notices.pop((host, name), None)
                    continue
            except OSError:
                continue
            self._unconfirmed.discard((host, name))
            if name in TORCH_MODULES:
                self._notices[host, _TORCH_KEY] = (
                    f"Host {host} has a different torch than the kernel, in {Path(path).parent}. "
                    "Install the same version on all hosts, and run `%distributed restart`."
                )
            else:
                self._notices[host, name] = (
                    f"Host {host} runs a different copy of the module {name} than the kernel has. "
                    f"Copy {local_path} to that host, and reload it or run `%distributed restart`."
                )

    def begin_job(self, may_reload: bool = False) -> None:
        self._unconfirmed = set(self._notices.copy()) if may_reload else set()
        self._shown = {key for key in self._shown.copy() if key[1] == _TORCH_KEY}

    def pop_notices(self, is_job_finished: bool = True) -> list[str]:
        """Returns the differences that the current job has not shown yet."""
        hidden = self._shown if is_job_finished else self._shown | self._unconfirmed
        notices = {key: text for key, text in self._notices.copy().items() if key not in hidden}
        self._shown.update(notices)
        return list(notices.values())


def _find_module_file(name: str) -> str | None:
    """Searches `sys.path`, without importing the parent packages as `find_spec` would."""
    directories = None
    for part in name.split("."):
        if not (spec := PathFinder.find_spec(part, directories)):
            return None
        directories = list(spec.submodule_search_locations or ())
    return spec.origin if spec else None
