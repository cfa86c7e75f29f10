"""Pickles functions by value, so that the active `Receiver` decides which globals they get."""

import dis
import functools
import importlib
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from .annotations import capture_annotations
from .change_log import ABSENT
from .immutability import is_lazy_import
from .receiver import (
    COPY_MARKER,
    FunctionGlobals,
    Namespace,
    Origin,
    RankFallback,
    get_main_namespace,
    get_receiver,
    implicit_variables,
)

_GLOBAL_OPERATIONS = {
    "LOAD_GLOBAL",
    "STORE_GLOBAL",
    "DELETE_GLOBAL",
    "LOAD_NAME",
    "LOAD_FROM_DICT_OR_GLOBALS",
}
_MODULE_ATTRIBUTES = ("__name__", "__package__", "__path__", "__file__")
_FUNCTION_ATTRIBUTES = (
    "__name__",
    "__qualname__",
    "__module__",
    "__doc__",
    "__defaults__",
    "__kwdefaults__",
    "__type_params__",
    "__dict__",
)


class FunctionReducer:
    """Reduces the functions of one pickle, preserving the globals and cells that they share.

    A function is created empty and completed afterwards, since it may reference itself.
    """

    def __init__(self) -> None:
        self.get_global_error: Callable[[Any], str | None] = lambda _: None
        """Returns the reason to omit the value of a global of `__main__`, if there is one."""
        self._namespaces: dict[int, _NamespacePlaceholder] = {}
        self._empty_cells: dict[int, CellType] = {}

    def reduce_function(self, function: FunctionType) -> tuple[Any, ...]:
        namespace = self._namespaces.setdefault(
            id(function.__globals__), _NamespacePlaceholder(function.__globals__)
        )
        cells = function.__closure__ or ()
        empty_cells = tuple(self._empty_cells.setdefault(id(cell), CellType()) for cell in cells)
        cell_values = {}
        for index, cell in enumerate(cells):
            with suppress(ValueError):  # the variable is unbound
                cell_values[index] = cell.cell_contents
        attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
        if annotate := capture_annotations(function):
            attributes["__annotate__"] = annotate
        else:
            attributes["__annotations__"] = function.__annotations__
        global_names, all_names = _find_names(function.__code__)
        used = namespace.select_globals(global_names, self.get_global_error)
        submodules = list(
            _find_submodules([*used.values.values(), *cell_values.values()], all_names)
        )
        state = used, submodules, cell_values, attributes
        arguments = function.__code__, namespace, empty_cells, used.missing_names
        return _create_function, arguments, state, None, None, _set_function_state


def reduce_cached_function(wrapper: Any) -> tuple[Any, ...]:
    """Reduces a result of `functools.lru_cache`. The copy starts with an empty cache."""
    excluded_names = ("cache_parameters", "__annotate__")
    state = {name: value for name, value in vars(wrapper).items() if name not in excluded_names}
    return _create_cached_function, (wrapper.__wrapped__, wrapper.cache_parameters()), state


@dataclass
class _NamespacePlaceholder:
    """Unpickles as the `__globals__` of the functions that were defined in `namespace`."""

    namespace: Namespace

    @property
    def origin(self) -> Origin:
        if self.namespace is get_main_namespace():
            return "main"
        return "copy" if COPY_MARKER in self.namespace else "module"

    def __reduce__(self) -> tuple[Any, ...]:
        attributes = {n: self.namespace[n] for n in _MODULE_ATTRIBUTES if n in self.namespace}
        return _create_globals, (self.origin, attributes)

    def select_globals(
        self, names: Iterable[str], get_error: Callable[[Any], str | None]
    ) -> FunctionGlobals:
        used = FunctionGlobals(self.origin, {}, [], [], {})
        fallback = self.namespace.get("__builtins__")
        rank_namespace = fallback.rank_namespace if isinstance(fallback, RankFallback) else {}
        for name in names:
            value = self.namespace.get(name, rank_namespace.get(name, ABSENT))
            if is_lazy_import(value):
                lazy_import, value = value, ABSENT
                with suppress(ImportError):  # an optional dependency, which the call may not use
                    value = lazy_import.resolve()
            if value is ABSENT:
                used.missing_names.append(name)
            elif used.origin == "main" and (error := get_error(value)):
                used.errors[name] = error
            else:
                used.values[name] = value
                if used.origin == "main" and value is implicit_variables.get(name, ABSENT):
                    used.implicit_names.append(name)
        return used


@functools.lru_cache(1024)
def _find_names(code: CodeType) -> tuple[tuple[str, ...], frozenset[str]]:
    """The global names in `code` and its nested scopes, and all names including attributes."""
    global_names = {i.argval for i in dis.get_instructions(code) if i.opname in _GLOBAL_OPERATIONS}
    all_names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            nested_global_names, nested_names = _find_names(constant)
            global_names.update(nested_global_names)
            all_names.update(nested_names)
    return tuple(sorted(global_names)), frozenset(all_names)


def _find_submodules(values: Iterable[Any], attribute_names: frozenset[str]) -> Iterator[str]:
    """After `import a.b`, a function's global is `a`, whose import alone does not provide `a.b`."""
    packages = [value.__name__ for value in values if issubclass(type(value), ModuleType)]
    for package in packages:
        prefix = f"{package}."
        lazy_names = {
            name.removeprefix(prefix).partition(".")[0]
            for name in tuple(getattr(sys, "lazy_modules", ()))
            if name.startswith(prefix)
        }
        for name in sorted(attribute_names):
            if (submodule := prefix + name) in sys.modules or name in lazy_names:
                packages.append(submodule)
                yield submodule


def _create_globals(origin: Origin, module_attributes: Namespace) -> Namespace:
    return get_receiver().create_globals(origin, module_attributes)


def _create_function(
    code: CodeType, namespace: Namespace, cells: tuple[CellType, ...], missing_names: list[str]
) -> Any:
    get_receiver().prepare_globals(namespace, missing_names)
    return FunctionType(code, namespace, closure=cells)


def _set_function_state(
    function: Any, state: tuple[FunctionGlobals, list[str], dict[int, Any], Namespace]
) -> None:
    used, submodules, cell_values, attributes = state
    for submodule in submodules:
        with suppress(ImportError):  # it was only a candidate
            importlib.import_module(submodule)
    get_receiver().add_globals(function.__globals__, used)
    for index, value in cell_values.items():
        function.__closure__[index].cell_contents = value
    for name, value in attributes.items():
        setattr(function, name, value)


def _create_cached_function(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
