"""Tracks the user's modules on a rank, and repeats the kernel's reloads of them."""

import importlib
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import decode_source
from pathlib import Path
from typing import Any, NamedTuple

from nbdist.compat.ipython_autoreload import AutoreloadCheck, autoreload_module
from nbdist.protocol.kernel_state import (
    TORCH_MODULES,
    ModuleCopy,
    Reimport,
    Reloads,
    ReloadTarget,
    compute_checksum,
)
from nbdist.system.import_events import call_before_imports

_LIBRARY_DIRECTORIES = (os.path.dirname(os.__file__) + "/", "/site-packages/", "/dist-packages/")


class _SourceFile(NamedTuple):
    path: str
    source: bytes
    modification_time: float | None
    """None if the file has been edited since the import, so that `source` is not what runs."""

    def is_edited(self) -> bool:
        return os.path.isfile(self.path) and os.path.getmtime(self.path) != self.modification_time


class UserModules:
    """The modules that are not installed packages, with the source that each was loaded from.

    Args:
        namespace: The rank's variables, to which `%autoreload 3` adds names.
        report_copies: Called with the modules that have been loaded or checked for edits.
    """

    def __init__(
        self, namespace: dict[str, Any], report_copies: Callable[[list[ModuleCopy]], None]
    ) -> None:
        self._namespace = namespace
        self._report_copies = report_copies
        self._files: dict[str, _SourceFile] = {}
        self._import_times: dict[str, float] = {}
        """Of the imports that `record_imports` has yet to see."""
        self._applied_reloads: dict[ReloadTarget, int] = {}
        self._reload_error: Exception | None = None
        call_before_imports(lambda name, _: self._import_times.update({name: time.time()}))

    def record_imports(self) -> None:
        """Reads the source of the modules that are new or reloaded. Any thread may call it."""
        copies = []
        for name in self._import_times.copy():
            if name in sys.modules and (import_time := self._import_times.pop(name, None)):
                copies += self._record_module(name, import_time)
        if copies:
            self._report_copies(copies)

    def apply_reloads(self, reloads: Reloads) -> None:
        """Repeats those of `reloads` that are new, for the modules that this rank has imported."""
        pending = [key for key in reloads if reloads[key] != self._applied_reloads.get(key)]
        if not pending:
            return
        self.record_imports()
        importlib.invalidate_caches()
        self._reimport_modules([key.name for key in pending if isinstance(key, Reimport)])
        autoreloaded_names: set[str] = set()
        # Checks come first, since the reloads that they caused in the kernel are listed too.
        for target in sorted(pending, key=lambda key: (isinstance(key, str), reloads[key])):
            if isinstance(target, AutoreloadCheck):
                autoreloaded_names.update(self._reload_edited_modules(target))
            elif isinstance(target, Reimport) or target in autoreloaded_names:
                pass  # already applied
            elif target in sys.modules and not _is_nbdist_module(target):
                with self._defer_reload_error(target), self._keep_importable(target):
                    importlib.reload(sys.modules[target])
            self._applied_reloads[target] = reloads[target]

    def raise_reload_error(self) -> None:
        """Raises the exception of a failed reload, once."""
        error, self._reload_error = self._reload_error, None
        if error:
            raise error

    @contextmanager
    def _defer_reload_error(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            error.add_note(f"The kernel has reloaded {name}, so this rank did too.")
            self._reload_error = error

    def _reimport_modules(self, names: list[str]) -> None:
        """Imports the user's modules among `names` anew, and rebinds the variables that hold them.

        It requires an edit, since the kernel cannot tell an import from a call of `find_spec`.
        """
        names = [name for name in names if name in self._files and name in sys.modules]
        if not any(self._files[name].is_edited() for name in names):
            return
        old_modules = {name: sys.modules.pop(name) for name in names}
        for name, old_module in old_modules.items():
            with self._defer_reload_error(name), self._keep_importable(name):
                module = importlib.import_module(name)
                variables = [key for key, value in self._namespace.items() if value is old_module]
                self._namespace.update(dict.fromkeys(variables, module))
        self.record_imports()
        for name, old_module in old_modules.items():  # after a failure, for the next attempt
            sys.modules.setdefault(name, old_module)

    def _reload_edited_modules(self, check: AutoreloadCheck) -> list[str]:
        """Returns the names of the modules that had been edited."""
        edited_names, copies = [], []
        for name, file in self._files.copy().items():
            if name not in sys.modules or not check.covers_module(name):
                continue
            with suppress(OSError):
                if (modification_time := os.path.getmtime(file.path)) != file.modification_time:
                    new_file = _SourceFile(
                        file.path, Path(file.path).read_bytes(), modification_time
                    )
                    self._autoreload_module(name, file, check)
                    self._files[name] = file = new_file
                    edited_names.append(name)
                copies.append(ModuleCopy(name, file.path, compute_checksum(file.source)))
        self._report_copies(copies)
        return edited_names

    def _autoreload_module(self, name: str, file: _SourceFile, check: AutoreloadCheck) -> None:
        module = sys.modules[name]
        old_values = vars(module).copy()
        try:
            is_incremental = check.is_incremental and file.modification_time is not None
            with self._keep_importable(name):
                autoreload_module(module, decode_source(file.source) if is_incremental else "")
        except Exception as error:  # as in the kernel, the cell then runs with the old code
            description = "".join(traceback.format_exception_only(error)).strip()
            print(f"[autoreload of {name} failed: {description}]", file=sys.stderr)
            return
        for key, value in vars(module).items() if check.imports_new_names else ():
            old_value = old_values.get(key)
            if not key.startswith("__") and self._namespace.get(key, old_value) is old_value:
                self._namespace[key] = value

    @contextmanager
    def _keep_importable(self, name: str) -> Iterator[None]:
        """A reload searches `sys.path`, which the kernel may have changed after its own reload."""
        file = self._files.get(name)
        entries = [str(Path(file.path.removesuffix("/__init__.py")).parent)] if file else []
        sys.path.extend(entries)
        try:
            yield
        finally:
            sys.path[:] = [entry for entry in sys.path if not any(entry is e for e in entries)]

    def _record_module(self, name: str, import_time: float) -> list[ModuleCopy]:
        """Returns [] for a module that is neither the user's nor one of `TORCH_MODULES`."""
        with suppress(AttributeError, OSError):
            # An ordinary attribute access would execute a module of `importlib.util.LazyLoader`.
            path = str(object.__getattribute__(sys.modules.get(name), "__file__"))
            is_library = is_library_module(name, path)
            if path.endswith(".py") and (name in TORCH_MODULES or not is_library):
                source, modification_time = Path(path).read_bytes(), os.path.getmtime(path)
                is_edited = import_time < modification_time <= time.time()
                if not is_library:
                    self._files[name] = _SourceFile(
                        path, source, None if is_edited else modification_time
                    )
                return [ModuleCopy(name, path, compute_checksum(source))]
        return []


def is_library_module(name: str, path: str | None) -> bool:
    """Whether the module in the file `path` is installed, and so is not the user's own."""
    return any(part in (path or "") for part in _LIBRARY_DIRECTORIES) or _is_nbdist_module(name)


def _is_nbdist_module(module_name: str) -> bool:
    """nbdist is never reloaded, since its modules hold the rank's connections."""
    return module_name.partition(".")[0] == "nbdist"
