"""Helpers for pickles that other libraries write, which refer to functions and classes by name."""

import sys
from collections.abc import Callable
from dataclasses import replace
from types import FunctionType
from typing import Any

from .pickling import Pickler
from .receiver import FunctionGlobals, Namespace

type GlobalsFilter = Callable[[FunctionGlobals], Namespace]


def is_definition(value: Any) -> bool:
    """Whether `value` is a function or a class."""
    return issubclass(type(value), type | FunctionType)


def find_definition(module_name: str, qualified_name: str) -> Any:
    """Returns what pickle would find, or None. Does not call a module's `__getattr__`."""
    first_name, *attribute_names = qualified_name.split(".")
    value = getattr(sys.modules.get(module_name), "__dict__", {}).get(first_name)
    for name in attribute_names:
        value = getattr(value, name, None)
    return value


def is_bound_to_name(definition: Any) -> bool:
    """False for a lambda, or for the class of an instance that was pushed without it."""
    return find_definition(definition.__module__, definition.__qualname__) is definition


class GlobalsFilterPickler(Pickler):
    """Pickles `filter_globals(used)` in place of the global variables of each function."""

    def __init__(self, file: Any, filter_globals: GlobalsFilter) -> None:
        super().__init__(file)
        self._filter_globals = filter_globals

    def reducer_override(self, value: Any) -> Any:
        if type(value) is FunctionGlobals and value.origin != "module":
            values = self._filter_globals(value)
            return replace(value, values=values, implicit_names=[]).__reduce_ex__(5)
        return super().reducer_override(value)
