"""Pickles the notebook's functions and classes for `torch.save` on a rank.

The pickle refers to them by name, as in one notebook, so any program that defines them can load it,
also with `weights_only=True`. The kernel lacks those that a distributed cell defined. An extra
record therefore holds them by value, and is read only for a name that `__main__` lacks.
"""

import functools
import io
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from numbers import Number
from types import ModuleType
from typing import Any

from .definitions import GlobalsFilterPickler, is_bound_to_name, is_definition
from .receiver import FunctionGlobals, Namespace, get_main_namespace

_MAX_CONSTANT_ITEMS = 1000


def create_pickler_class(write_record: Callable[[bytes], object]) -> type[pickle.Pickler]:
    """Returns a class for one `dump`, which calls `write_record` if it pickles a definition."""
    definitions: Namespace = {}
    shadowed_variables: Namespace = {}
    temporary_names: set[str] = set()
    namespace = get_main_namespace()

    class CheckpointPickler(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if not is_definition(value):
                return NotImplemented
            if value.__module__ and value.__module__ not in sys.modules:  # only the kernel has it
                return pickle.loads, (_pickle_definition(value),)
            if value.__module__ != "__main__":
                return NotImplemented
            name = value.__qualname__
            if not is_bound_to_name(value):
                if not name.isidentifier() or name in definitions:
                    return pickle.loads, (_pickle_definition(value),)
                # pickle verifies the name, so a pushed class is bound to it during the dump.
                if name in namespace:
                    shadowed_variables.setdefault(name, namespace[name])
                temporary_names.add(name)
                namespace[name] = value
            first_name = name.partition(".")[0]
            definitions[first_name] = namespace[first_name]
            return NotImplemented

        def dump(self, value: Any) -> None:
            try:
                super().dump(value)
            finally:
                for name in temporary_names - shadowed_variables.keys():
                    namespace.pop(name, None)
                namespace.update(shadowed_variables)
            pickles = {}
            for name, definition in definitions.items():
                with suppress(Exception):  # it still loads wherever the name is defined
                    pickles[name] = _pickle_definition(definition)
            if pickles:
                write_record(pickle.dumps(pickles))

    return CheckpointPickler


def create_unpickler_class(record: bytes) -> type[pickle.Unpickler]:
    """Returns a class that falls back on the definitions in `record`."""
    pickles: dict[str, bytes] = pickle.loads(record)

    class CheckpointUnpickler(pickle.Unpickler):
        def find_class(self, module_name: str, qualified_name: str) -> Any:
            name, *attribute_names = qualified_name.split(".")
            if module_name != "__main__" or name in get_main_namespace() or name not in pickles:
                return super().find_class(module_name, qualified_name)
            return functools.reduce(getattr, attribute_names, pickle.loads(pickles[name]))

    return CheckpointUnpickler


def _pickle_definition(definition: Any) -> bytes:
    with io.BytesIO() as file:
        pickler = GlobalsFilterPickler(file, _select_shareable_globals)
        pickler.includes_cell_sources = False  # users share checkpoints
        pickler.dump(definition)
        return file.getvalue()


def _select_shareable_globals(used: FunctionGlobals) -> Namespace:
    return {
        name: value
        for name, value in used.values.items()
        if is_definition(value) or isinstance(value, ModuleType) or _is_numeric_constant(value)
    }


def _is_numeric_constant(value: Any) -> bool:
    """Whether `value` is a number, or small containers of numbers. Other data may be private."""
    pending = [value]
    for _ in range(_MAX_CONSTANT_ITEMS):
        item = pending.pop()
        if type(item) in (list, tuple, dict) and len(item) < _MAX_CONSTANT_ITEMS:
            pending += item.values() if type(item) is dict else item
        elif not (item is None or isinstance(item, Number)):
            return False
        if not pending:
            return True
    return False
