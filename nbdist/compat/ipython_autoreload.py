"""A patch and undocumented names of IPython's extension `autoreload`."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from nbdist.system.import_hook import call_after_import

_old_objects: dict[tuple[str, str], list[Any]] = {}
"""Weak references to the earlier versions of functions and classes, which a reload updates."""


class AutoreloadCheck(NamedTuple):
    """The settings with which `%autoreload` has looked for edited modules."""

    included: frozenset[str] | None
    """The module names of `%aimport` under `%autoreload 1`. None stands for all modules."""
    skipped: frozenset[str]
    is_incremental: bool
    """Whether edited functions are patched without executing the module again."""
    imports_new_names: bool

    def covers_module(self, name: str) -> bool:
        return name not in self.skipped and (self.included is None or name in self.included)


def call_before_autoreload(callback: Callable[[AutoreloadCheck], None]) -> None:
    """Calls `callback` whenever the extension looks for edited modules. It has no such event."""

    def patch_extension(extension: ModuleType) -> None:
        original_check = extension.ModuleReloader.check

        def check(self: Any, check_all: bool = False, do_reload: bool = True, **kwargs: Any) -> Any:
            if do_reload and (self.enabled or check_all):
                included = None if check_all or self.check_all else frozenset(self.modules)
                is_incremental = self.deduper_reloader.enabled and not self.autoload_obj
                skipped = frozenset(self.skip_modules)
                callback(AutoreloadCheck(included, skipped, is_incremental, self.autoload_obj))
            return original_check(self, check_all, do_reload, **kwargs)

        extension.ModuleReloader.check = check

    call_after_import("IPython.extensions.autoreload", patch_extension)


def autoreload_module(module: ModuleType, old_source: str) -> None:
    """Reloads one module as the extension does. An empty `old_source` executes all of it again.

    The extension's own reloader misses the edits that precede its creation, and reads the
    modification time of every loaded module for each cell.
    """
    from IPython.extensions.autoreload import superreload
    from IPython.extensions.deduperreload.deduperreload import DeduperReloader

    patcher = DeduperReloader()
    patcher.source_by_modname[module.__name__] = old_source
    if not patcher.maybe_reload_module(module):
        superreload(module, importlib.reload, _old_objects)
