"""Pickles by value the objects that pickle would look up by name, which a receiver may not have."""

import functools
import sys
import typing
import uuid
from collections.abc import Callable
from types import FunctionType
from typing import Any

from .change_log import ABSENT
from .functions import reduce_cached_function
from .receiver import get_main_namespace

_EVALUATE = "__nbdist_evaluate__"
"""The global through which an unpickled type alias computes its value."""

# Most of these types do not support weak references, so transferred instances are never released.
_objects_by_token: dict[str, Any] = {}
_tokens_by_id: dict[int, str] = {}


def reduce_named_object(value: Any) -> Any:
    """Reduces an instance of one of `NAMED_TYPES`. Returns NotImplemented if it is importable."""
    module_name = getattr(value, "__module__", "__main__")
    found = None if module_name == "__main__" else sys.modules.get(module_name)
    for name in getattr(value, "__qualname__", getattr(value, "__name__", "")).split("."):
        found = getattr(found, name, None)
    return NotImplemented if found is value else NAMED_TYPES[type(value).__name__](value)


def _reduce_unique_object(value: Any, create: Callable[..., Any], *arguments: Any) -> Any:
    """A reduction that calls `create` once per process, so that `is` holds across transfers."""
    token = _tokens_by_id.setdefault(id(value), uuid.uuid4().hex)
    _objects_by_token.setdefault(token, value)
    return _find_or_create_object, (token, create, arguments)


def _find_or_create_object(token: str, create: Callable[..., Any], arguments: Any) -> Any:
    if token not in _objects_by_token:
        _objects_by_token[token] = create(*arguments)
        _tokens_by_id.setdefault(id(_objects_by_token[token]), token)
    return _objects_by_token[token]


def _reduce_sentinel(value: Any) -> Any:
    reduction = _reduce_unique_object(
        value, _create_sentinel, value.__name__, value.__module__, repr(value)
    )
    if get_main_namespace().get(value.__name__, ABSENT) is value:
        return _find_global_sentinel, (value.__name__, *reduction)
    return reduction


def _find_global_sentinel(name: str, create: Callable[..., Any], arguments: Any) -> Any:
    """Prefers the receiver's sentinel of that name, with which pushed functions will compare."""
    value = get_main_namespace().get(name)
    return value if type(value) is sentinel else create(*arguments)


def _create_sentinel(name: str, module_name: str, text: str) -> Any:
    value = sentinel(name, repr=text)
    value.__module__ = module_name
    return value


def _reduce_type_alias(alias: Any) -> Any:
    """The value stays deferred, since it may name the alias itself or something undefined."""
    prefixes = {typing.TypeVar: "", typing.TypeVarTuple: "*", typing.ParamSpec: "**"}
    parameters = [prefixes[type(p)] + p.__name__ for p in alias.__type_params__]
    evaluate = alias.evaluate_value
    if not isinstance(evaluate, FunctionType):  # made by the constructor, not by the statement
        arguments = alias.__name__, alias.__value__, alias.__type_params__
        return _reduce_unique_object(alias, _create_evaluated_alias, *arguments)
    reduction = _reduce_unique_object(
        alias, _create_deferred_alias, alias.__name__, alias.__module__, parameters
    )
    evaluate = evaluate.__globals__.get(_EVALUATE, evaluate)
    return *reduction, evaluate, None, None, _set_alias_evaluator


def _create_evaluated_alias(name: str, value: Any, parameters: Any) -> Any:
    return typing.TypeAliasType(name, value, type_params=parameters)


def _create_deferred_alias(name: str, module_name: str, parameters: list[str]) -> Any:
    """Only the `type` statement can create an alias before its value."""
    namespace: dict[str, Any] = {"__name__": module_name, _EVALUATE: None}
    parameter_list = f"[{', '.join(parameters)}]" if parameters else ""
    exec(f"type {name}{parameter_list} = {_EVALUATE}()", namespace)
    return namespace[name]


def _set_alias_evaluator(alias: Any, evaluate: FunctionType) -> None:
    namespace = alias.evaluate_value.__globals__
    if _EVALUATE in namespace:  # otherwise the alias was defined in this process
        namespace[_EVALUATE] = evaluate
        cells = dict(zip(evaluate.__code__.co_freevars, evaluate.__closure__ or (), strict=True))
        for parameter in alias.__type_params__:
            if parameter.__name__ in cells:
                cells[parameter.__name__].cell_contents = parameter


def _reduce_type_parameter(parameter: Any) -> Any:
    options = {
        name: getattr(parameter, f"__{name}__")
        for name in ("bound", "default", "covariant", "contravariant", "infer_variance")
        if getattr(parameter, f"__{name}__", None)
    }
    create_parameter = functools.partial(parameter.__class__, **options)
    constraints = getattr(parameter, "__constraints__", ())
    return _reduce_unique_object(parameter, create_parameter, parameter.__name__, *constraints)


def _reduce_new_type(new_type: Any) -> Any:
    reduction = _reduce_unique_object(
        new_type, typing.NewType, new_type.__name__, new_type.__supertype__
    )
    return *reduction, vars(new_type)


NAMED_TYPES: dict[str, Callable[[Any], Any]] = {
    "_lru_cache_wrapper": reduce_cached_function,
    "object": lambda value: _reduce_unique_object(value, object),  # commonly used as a sentinel
    "sentinel": _reduce_sentinel,
    "NewType": _reduce_new_type,
    "ParamSpec": _reduce_type_parameter,
    "TypeAliasType": _reduce_type_alias,
    "TypeVar": _reduce_type_parameter,
    "TypeVarTuple": _reduce_type_parameter,
}
"""The reducers, by the name of a type of the standard library."""
