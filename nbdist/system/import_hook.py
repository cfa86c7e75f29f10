"""Runs a callback when a module is imported, to adapt a library without importing it."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_pending_callbacks: dict[str, list[Callable[[ModuleType], None]]] = {}
_context_factories: dict[str, Callable[[], AbstractContextManager[None]]] = {}


def call_after_import(module_name: str, callback: Callable[[ModuleType], None]) -> None:
    """Calls `callback(module)` once the module has executed, or now if it is already imported."""
    if module_name in sys.modules:
        callback(sys.modules[module_name])
        return
    _pending_callbacks.setdefault(module_name, []).append(callback)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def wrap_import(
    module_name: str, create_context: Callable[[], AbstractContextManager[None]]
) -> None:
    """Executes the module in the context that `create_context` returns, when it is imported."""
    _context_factories[module_name] = create_context
    call_after_import(module_name, lambda _: None)


class _PostImportFinder:
    """A meta path finder that wraps the loader which the other finders return.

    A search consumes no callback, since it may come from `importlib.util.find_spec`, and since the
    import may fail and be repeated.
    """

    def find_spec(self, name: str, *arguments: Any) -> ModuleSpec | None:
        if name not in _pending_callbacks:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, *arguments)):
                if spec.loader:
                    spec.loader = _CallbackLoader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _CallbackLoader:
    """A proxy, because a loader such as a zip archive's is shared between modules."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        spec = module.__spec__
        module.__loader__ = spec.loader = self._loader
        with _context_factories.get(spec.name, nullcontext)():
            self._loader.exec_module(module)
        if spec.name in sys.modules:  # not a private copy from `module_from_spec`
            for callback in _pending_callbacks.pop(spec.name, ()):
                callback(module)


_finder = _PostImportFinder()
