"""Decides which values a push may replace without discarding state."""

import dataclasses
import functools
import types
from typing import Any

_IMMUTABLE_TYPE_NAMES = {
    "builtins": "NoneType ellipsis int float complex str bytes range slice sentinel lazy_import "
    "type module function property classmethod staticmethod method_descriptor",
    "datetime": "date time timedelta tzinfo",
    "decimal": "Decimal",
    "enum": "Enum",
    "fractions": "Fraction",
    "functools": "_lru_cache_wrapper",
    "numpy": "number bool dtype datetime64 timedelta64 ufunc _ArrayFunctionDispatcher",
    "pathlib": "PurePath",
    "re": "Pattern",
    "torch": "dtype device layout memory_format",
    "types": "GenericAlias",
    "typing": "TypeAliasType TypeVar TypeVarTuple ParamSpec NewType Union _Final",
    "uuid": "UUID",
}
"""Base classes by package. Names avoid the import of those packages."""


def is_immutable(value: Any) -> bool:
    """Whether `value` is code, or a value that cannot be modified in place at any depth."""
    if (components := _get_components(value)) is not None:
        return all(map(is_immutable, components))
    return _is_immutable_type(type(value))


def is_equivalent(first: Any, second: Any) -> bool:
    """Whether two values are interchangeable. False if that is unknown, as for mutable values."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, types.FunctionType):
        return not first.__closure__ and is_equivalent(
            *(
                (f.__code__, f.__defaults__, *(f.__kwdefaults__ or {}).items())
                for f in (first, second)
            )
        )
    if isinstance(first, tuple):
        return len(first) == len(second) and all(map(is_equivalent, first, second))
    is_comparable = isinstance(first, types.CodeType) or all(map(is_immutable, (first, second)))
    return is_comparable and bool(first == second)


def is_lazy_import(value: Any) -> bool:
    return type(value).__name__ == "lazy_import"


def _get_components(value: Any) -> Any:
    """The contents of a shallowly immutable object, or None for any other."""
    cls = type(value)
    if issubclass(cls, tuple | frozenset):
        return value
    if cls.__name__ == "frozendict":
        return value.items()
    if cls is functools.partial:
        return value.func, value.args, *value.keywords.values()
    if cls in (types.MethodType, types.BuiltinFunctionType):
        return [value.__self__]
    if dataclasses.is_dataclass(cls) and cls.__dataclass_params__.frozen:  # type: ignore[attr-defined]
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
        return []  # a decorated function
    return None


def _is_immutable_type(cls: type) -> bool:
    return cls is object or any(
        base.__name__ in _IMMUTABLE_TYPE_NAMES.get(base.__module__.partition(".")[0], "").split()
        for base in cls.__mro__
    )
