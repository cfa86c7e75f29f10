"""Wraps a method of another library's class or object."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from .import_hook import call_after_import


def wrap_attribute(
    owner: object, name: str, wrapper: Callable[..., Any], hooks: ExitStack | None = None
) -> None:
    """Makes `owner.name(...)` call `wrapper(original, ...)`, until `hooks` closes, if it is given.

    If `owner` is a class, `original` is unbound and the instance is the first argument.
    """
    original = getattr(owner, name)

    @functools.wraps(original)
    def call_wrapper(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    if hooks and name in vars(owner):
        hooks.callback(setattr, owner, name, original)
    elif hooks:
        hooks.callback(delattr, owner, name)
    setattr(owner, name, call_wrapper)


def wrap_method(path: str, wrapper: Callable[..., Any]) -> None:
    """Applies `wrap_attribute` to "module:Class.name" once that module is imported."""
    module_name, _, qualified_name = path.partition(":")
    class_name, _, name = qualified_name.partition(".")
    call_after_import(
        module_name, lambda module: wrap_attribute(getattr(module, class_name), name, wrapper)
    )


def call_before_method(path: str, callback: Callable[..., object]) -> None:
    """Calls `callback` with the arguments of each call of the method "module:Class.name"."""

    def call_both(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        callback(*args, **kwargs)
        return original(*args, **kwargs)

    wrap_method(path, call_both)
