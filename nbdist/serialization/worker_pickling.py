"""Pickles the notebook's functions and classes for the `multiprocessing` workers of a rank."""

import io
import pickle
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NoReturn

from nbdist.compat.cloudpickle import find_class_by_id, get_class_id
from nbdist.compat.multiprocessing import (
    allow_inheritance,
    get_registered_reducer,
    is_pickling_new_process,
)
from nbdist.system.accelerator import get_device_type

from . import pickling
from .definitions import (
    GlobalsFilter,
    GlobalsFilterPickler,
    find_definition,
    is_bound_to_name,
    is_definition,
)
from .receiver import FunctionGlobals, Namespace, RestoreReceiver

_PLACEHOLDER_METHODS = "init getattr call bool len iter next getitem setitem enter exit"


def reduce_in_rank(value: Any) -> Any:
    """A new process gets definitions by value, with their current globals.

    A later task names them if it can, so that its size does not depend on those globals.
    """
    if not is_definition(value):
        return NotImplemented
    if is_bound_to_name(value) and not (
        value.__module__ == "__main__" and is_pickling_new_process()
    ):
        return NotImplemented
    return load_in_worker, (dump_for_worker(value),)


def reduce_in_worker(value: Any) -> Any:
    """A result refers to the rank's own class, whether or not that has a name there."""
    if is_pickling_new_process():
        return reduce_in_rank(value)
    if not is_definition(value):
        return NotImplemented
    if isinstance(value, type) and (class_id := get_class_id(value)):
        name = value.__qualname__ if is_bound_to_name(value) else ""
        return _find_class, (class_id, value.__module__, name)
    return NotImplemented if isinstance(value, type) else reduce_in_rank(value)


def dump_for_worker(value: Any, excluded_names: Collection[str] = ()) -> bytes:
    """Pickles `value` with the globals that it uses, except for `excluded_names`.

    A global that cannot be pickled is an error only if the worker uses it.
    """

    def exclude_globals(used: FunctionGlobals) -> Namespace:
        names = excluded_names if used.origin == "main" else ()
        return {name: value for name, value in used.values.items() if name not in names}

    def replace_unpicklable_globals(used: FunctionGlobals) -> Namespace:
        return {
            name: _substitute_global(name, value) for name, value in exclude_globals(used).items()
        }

    try:
        return _pickle_with_filter(value, exclude_globals)
    except Exception:
        return _pickle_with_filter(value, replace_unpicklable_globals)


def load_in_worker(data: bytes) -> Any:
    with _WorkerReceiver().enter_scope():
        return pickling.loads(data, (), get_device=get_device_type)


def create_placeholder_class(name: str, error: str) -> type:
    """Stands for a variable that could not be sent. Using it or an instance raises an error.

    An error during unpickling would end a `Pool`'s worker, and the pool would wait forever.
    """

    def raise_error(*_: Any, **__: Any) -> NoReturn:
        raise pickle.PicklingError(
            f"{name} cannot be sent to a worker process: {error}. Create it in the worker, for "
            "example in an initializer, or use the start method 'fork'."
        )

    methods = {f"__{method}__": raise_error for method in _PLACEHOLDER_METHODS.split()}
    return type(f"<unpicklable {name}>", (), {**methods, "__setstate__": lambda *_: None})


class _WorkerPickler(GlobalsFilterPickler):
    """As in a fork, what is shared between processes stays shared, and other tensors are copied."""

    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if (reduce_value := get_registered_reducer(cls)) and (
            str(cls.__module__).startswith(("multiprocessing", "ctypes", "socket"))
            or (
                cls.__name__ == "UntypedStorage"
                and value.device.type == "cpu"
                and value.is_shared()
            )
        ):
            return reduce_value(value)
        return super().reducer_override(value)


class _WorkerReceiver(RestoreReceiver):
    """All functions share the worker's `__main__`, whose variables keep their values."""

    def add_globals(self, namespace: Namespace, used: FunctionGlobals) -> None:
        for name, value in used.values.items():
            namespace.setdefault(name, value)

    def update_class(self, cls: type, attributes: Namespace, is_named: bool) -> None:
        """Keeps the class attributes that the worker has changed."""


@dataclass
class _UnpicklableGlobal:
    name: str
    error: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _create_placeholder, (self.name, self.error)


def _create_placeholder(name: str, error: str) -> Any:
    return object.__new__(create_placeholder_class(name, error))


def _substitute_global(name: str, value: Any) -> Any:
    """Returns `value`, or a substitute if it cannot be pickled, apart from its own globals."""
    try:
        _pickle_with_filter(value, lambda _: {})
    except Exception as error:
        return _UnpicklableGlobal(name, str(error))
    return value


def _pickle_with_filter(value: Any, filter_globals: GlobalsFilter) -> bytes:
    with io.BytesIO() as file, allow_inheritance():
        _WorkerPickler(file, filter_globals).dump(value)
        return file.getvalue()


def _find_class(class_id: str, module_name: str, qualified_name: str) -> Any:
    return find_definition(module_name, qualified_name) or find_class_by_id(class_id)
