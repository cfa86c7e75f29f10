"""Digests of the user's code, which ignore comments and line numbers, for resuming a sweep."""

import ast
import dataclasses
import hashlib
import os
import re
import site
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Collection, Iterable
from contextlib import suppress
from enum import Enum
from functools import partial
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from .tasks import RESULT_KEY, Objects
from .used_names import find_cell_inputs, find_global_reads

_MAX_CONSTANT_LENGTH = 100  # a longer container is data
_SCALAR_TYPES = (type(None), int, float, complex, str, bytes, range, PurePath, Enum)
_ADDRESS_PATTERN = re.compile(r"0x[\da-f]+")
_STATE_NAME_PATTERN = re.compile("_.*|training|epoch")
_LIBRARY_DIRECTORIES = tuple(
    os.path.join(directory, "")
    for directory in (
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
        str(Path(__file__).parents[1]),
    )
)


class CodeDigester:
    """Digests values, and the user's functions, classes, modules and constants that they use.

    Of any other object, its class and its hyperparameters count, but not its data.
    """

    def __init__(self) -> None:
        self.digests: dict[str, str] = {}
        """By the name of a variable."""
        self.missing_names: set[str] = set()
        """The globals that are read but not defined, including builtins."""
        self._active_ids: set[int] = set()

    def add_value(self, name: str, value: Any) -> None:
        if name not in self.digests:
            self.digests[name] = ""  # which ends a recursion
            description = repr(self._describe_value(value))
            self.digests[name] = hashlib.sha256(description.encode()).hexdigest()[:16]

    def add_variables(self, names: Iterable[str], namespace: Objects) -> None:
        module_name = namespace.get("__name__", "__main__")
        prefix = "" if module_name == "__main__" else f"{module_name}."
        for name in sorted(names):
            if name in namespace:
                self.add_value(prefix + name, namespace[name])
            elif not prefix:
                self.missing_names.add(name)

    def _describe_value(self, value: Any) -> Any:
        if isinstance(value, _SCALAR_TYPES):
            return repr(value)
        if id(value) in self._active_ids:
            return "cycle"
        self._active_ids.add(id(value))
        parts = [self._describe_value(part) for part in self._list_parts(value)]
        self._active_ids.remove(id(value))
        return sorted(parts, key=repr) if isinstance(value, set | frozenset) else parts

    def _list_parts(self, value: Any) -> Iterable[Any]:
        match value:
            case tuple() | list() | set() | frozenset() if len(value) <= _MAX_CONSTANT_LENGTH:
                return value
            case dict() if len(value) <= _MAX_CONSTANT_LENGTH:
                return list(value.items())
            case CodeType():
                return value.co_code, *value.co_consts, *value.co_names
            case FunctionType():
                return self._list_function_parts(value)
            case MethodType():
                return value.__func__, value.__self__
            case partial():
                return value.func, value.args, value.keywords
            case property():
                return [value.fget]
            case staticmethod() | classmethod():
                return [value.__func__]
            case ModuleType():
                path: Any = vars(value).get("__file__")
                has_source = path and _is_user_file(path) and os.path.exists(path)
                return value.__name__, has_source and Path(path).read_bytes()
            case type():
                return _list_class_parts(value)
            case SimpleNamespace() | Namespace():
                return [vars(value)]
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        field_values = (getattr(value, field.name, None) for field in fields)
        return type(value), *field_values, *_list_hyperparameters(value)

    def _list_function_parts(self, function: FunctionType) -> Iterable[Any]:
        code = function.__code__
        if not _is_user_file(code.co_filename):  # which may decorate a function of the user's
            return function.__qualname__, vars(function).get("__wrapped__")
        self.add_variables(find_global_reads(code), function.__globals__)
        closure = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it is empty
                closure.append(cell.cell_contents)
        return code, function.__defaults__, function.__kwdefaults__, closure


def digest_rank_code(
    shell: Any, names: Collection[str], cell: str, parameter_names: Collection[str]
) -> Objects:
    """A task, whose result has the digests of `cell`, its inputs and the variables `names`."""
    digester = CodeDigester()
    digester.digests |= dict.fromkeys(parameter_names, "")  # they hide the rank's variables
    with suppress(SyntaxError):  # which the trials report
        source = shell.transform_cell(cell)
        digester.add_value("the cell", ast.dump(ast.parse(source)))
        digester.add_variables(find_cell_inputs(source), shell.user_ns)
    digester.add_variables(names, shell.user_ns)
    return {RESULT_KEY: digester.digests}


def _list_hyperparameters(value: Any) -> Iterable[Any]:
    """Omits most libraries' attributes, which may be a timestamp or a temporary path."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.nn.Module):
        yield _ADDRESS_PATTERN.sub("", repr(value))
    if _has_user_source(type(value)) or (torch and isinstance(value, torch.utils.data.DataLoader)):
        for name, item in sorted(getattr(value, "__dict__", {}).items()):
            if isinstance(item, _SCALAR_TYPES) and not _STATE_NAME_PATTERN.fullmatch(name):
                yield name, item


def _has_user_source(cls: type) -> bool:
    """Unlike `trials.boundaries.is_user_class`, it is False if the module is not imported."""
    path = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return cls.__module__ == "__main__" or bool(path and _is_user_file(path))


def _list_class_parts(cls: type) -> Iterable[Any]:
    if not _has_user_source(cls):
        return [cls.__qualname__]
    members = [
        (name, member)
        for name, member in sorted(vars(cls).items())
        if not name.startswith("_") or (isinstance(member, FunctionType) and "annotate" not in name)
    ]
    return cls.__bases__, *members


def _is_user_file(path: str) -> bool:
    return not path.startswith((*_LIBRARY_DIRECTORIES, "<frozen"))
