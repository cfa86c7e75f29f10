"""Reports each import and reload as it starts, so that nobody has to poll `sys.modules`."""

import sys
from collections.abc import Callable
from types import ModuleType


def call_before_imports(callback: Callable[[str, bool], None]) -> None:
    """Calls `callback(module_name, is_reload)` whenever Python searches for a module."""
    sys.meta_path.insert(0, _ImportListener(callback))


class _ImportListener:
    """A meta path finder that finds nothing. Only a reload passes a `target`."""

    def __init__(self, callback: Callable[[str, bool], None]) -> None:
        self._callback = callback

    def find_spec(self, name: str, path: object = None, target: ModuleType | None = None) -> None:
        self._callback(name, target is not None)
