"""Pickles users' objects, including the functions and classes that a notebook defines."""

import io
import operator
import pickle
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType, FunctionType
from typing import Any

import cloudpickle
import numpy as np

from nbdist.compat.cloudpickle import is_pickled_by_reference

from .annotations import reduce_forward_reference
from .cell_sources import reduce_code
from .classes import reduce_class
from .functions import FunctionReducer
from .immutability import is_lazy_import
from .named_objects import NAMED_TYPES, reduce_named_object
from .receiver import RestoreReceiver
from .reducers import package_reducers
from .storages import gpu_device_getter, reduce_storage

is_restoring_world = ContextVar("is_restoring_world", default=False)
"""True while all ranks unpickle the same objects, which may therefore make collective calls."""
transfer_reducer: ContextVar[Callable[[Any], Any]] = ContextVar(
    "transfer_reducer", default=lambda _: NotImplemented
)
"""Rules for the current pull or restart, which precede all others. Like `reducer_override`."""


@contextmanager
def enter_world_restore() -> Iterator[None]:
    """Sets `is_restoring_world`, for unpickling the variables that a restart keeps."""
    with is_restoring_world.set(True), RestoreReceiver().enter_scope():
        yield


def dumps(value: object) -> bytes:
    """Pickles `value` with all its buffers in-band. Plain `pickle.loads` can read the result."""
    with io.BytesIO() as file:
        Pickler(file).dump(value)
        return file.getvalue()


def loads(data: Any, buffers: Sequence[Any], get_device: Callable[[], Any] | None) -> Any:
    """Like `pickle.loads`, but tensors that were on a GPU go to `get_device()`, not to the CPU."""
    with gpu_device_getter.set(get_device):
        return pickle.loads(data, buffers=buffers)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle's Pickler, extended for storages, cells' code, classes and `package_reducers`."""

    def __init__(
        self, file: Any, on_buffer: Callable[[pickle.PickleBuffer], object] | None = None
    ) -> None:
        super().__init__(file, protocol=5, buffer_callback=on_buffer)
        self.function_reducer = FunctionReducer()
        self.includes_cell_sources = True
        """Whether a code object is pickled with the text of its cell, which may contain secrets."""
        self.named_object_ids: set[int] = set()
        """The ids of the objects that the user transfers by name."""
        self.storage_buffer_ids: set[int] = set()
        """The ids of the buffers that hold tensor data."""

    def reducer_override(self, value: Any) -> Any:
        module = str(type(value).__module__)
        if (reduction := transfer_reducer.get()(value)) is not NotImplemented:
            return reduction
        reduce_value = package_reducers.get(module.partition(".")[0])
        if reduce_value and (reduction := reduce_value(value)) is not NotImplemented:
            return reduction
        if module == "torch.storage":
            return reduce_storage(value, self.storage_buffer_ids)
        if type(value) is CodeType:
            reduction = self.dispatch_table[CodeType](value)
            return reduce_code(value, reduction) if self.includes_cell_sources else reduction
        if type(value) is np.ndarray and not value.flags.writeable:
            return value.copy().__reduce_ex__(5)  # so that the receiver's array is writable
        if type(value) is FunctionType and not is_pickled_by_reference(value):
            return self.function_reducer.reduce_function(value)
        if module in ("builtins", "functools", "typing") and type(value).__name__ in NAMED_TYPES:
            return reduce_named_object(value)
        if module == "annotationlib" and type(value).__name__ == "ForwardRef":
            return reduce_forward_reference(value)
        if type(value) is weakref.WeakKeyDictionary:  # as in the closure of a `singledispatch`
            return weakref.WeakKeyDictionary, (), None, None, iter(list(value.items()))
        if is_lazy_import(value):
            return operator.getitem, ([value.resolve()], 0)
        reduction = super().reducer_override(value)
        if reduction is not NotImplemented and isinstance(value, type):
            return reduce_class(value, reduction, id(value) in self.named_object_ids)
        return reduction
