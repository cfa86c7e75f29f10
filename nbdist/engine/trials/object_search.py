"""Finds the objects that a sweep's code can reach, and creates their records.

The search follows references, and the names of the globals that the user's functions read.
"""

import functools
import gc
import random
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np
lazy import torch

from nbdist.compat.torch_data_loader import detach_persistent_workers
from nbdist.serialization.receiver import COPY_MARKER

from ..used_names import find_global_reads, iterate_scopes
from . import boundaries
from .arrays import ArrayProtector
from .generators import GENERATOR_TYPES, GeneratorSet
from .records import (
    CONTAINER_TYPES,
    CacheRecord,
    CallbackRecord,
    ContainerRecord,
    IteratorRecord,
    NamespaceRecord,
    Record,
    SlotRecord,
    TokenizerRecord,
)
lazy from .tensors import StorageRecord, TensorRecord, create_usage_guard, has_storage

type _Visitor = Callable[[Any], Iterable[Any]]
"""Records one aspect of an object, and returns the objects to which that refers."""

_ATOMIC_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes})
_NAMESPACE_ACCESSORS = {"globals", "eval", "exec"}
"""Code that calls one can reach every variable, by a name that it computes."""
_TENSOR_CONVERSIONS = {"from_numpy", "as_tensor", "from_dlpack", "frombuffer"}
_AMBIGUOUS_CONVERSIONS = {"asarray", "Tensor", "FloatTensor", "DoubleTensor", "LongTensor"}
"""They count only in a process that has imported torch."""
_MAX_FAST_TENSOR_RECORDS = 1000


class ObjectSearch:
    """A breadth-first search from one variable at a time, so that errors can name the variable."""

    def __init__(self, shell: Any, arrays: ArrayProtector, generators: GeneratorSet) -> None:
        self._shell = shell
        self._arrays = arrays
        self._generators = generators
        self._records: list[Record] = [arrays, generators]
        self._tensor_records: list[Record] = []
        self._pending_variables: list[tuple[str, Any]] = []
        self._variable = ""
        self._used_names: set[str] = set()
        self._storages: dict[int, StorageRecord] = {}
        self._columns: list[Any] = []
        self._containers: dict[type, list[Any]] = defaultdict(list)
        self._get_visitors: Callable[[Any], list[_Visitor]] = functools.cache(self._select_visitors)
        self._is_resource_type = functools.cache(boundaries.is_resource_type)
        self._is_user_class: Callable[[Any], bool] = functools.cache(boundaries.is_user_class)
        # These are restored with the process's state, or belong to IPython.
        excluded = [shell.user_ns, shell.user_module, sys.modules, sys.path]
        excluded += [random.seed.__self__, np.random.rand.__self__]  # type: ignore[attr-defined]
        excluded += [torch.default_generator] if "torch" in sys.modules else []
        self._visited = {id(value): value for value in excluded}

    def create_records(self, roots: Iterable[tuple[str, Any]]) -> list[Record]:
        for name, root in roots:
            if isinstance(root, CodeType):
                self._add_used_variables(root)
            else:
                self._pending_variables.append((name, root))
        for self._variable, value in self._pending_variables:  # noqa: B020 - the list grows
            level = [value]
            while level:
                level = self._visit_level(level)
        conversions = _TENSOR_CONVERSIONS.union(
            _AMBIGUOUS_CONVERSIONS if "torch" in sys.modules else ()
        )
        if self._used_names & conversions:
            self._records += self._arrays.back_up_shared_arrays(self._columns)
        if len(self._tensor_records) > _MAX_FAST_TENSOR_RECORDS:
            for record in self._tensor_records:
                record.is_slow = True
        return self._records

    def _visit_level(self, level: list[Any]) -> list[Any]:
        children: list[Any] = []
        for value in level:
            if (cls := type(value)) not in _ATOMIC_TYPES and id(value) not in self._visited:
                self._visited[id(value)] = value
                for visit in self._get_visitors(cls):
                    children += visit(value)
        while self._containers:  # one record for many, which compares them at the speed of C
            self._records.append(record := ContainerRecord(*self._containers.popitem()))
            children += record.iterate_children()
        return children

    def _select_visitors(self, cls: type) -> list[_Visitor]:
        for kind, visitor in (
            (type, self._visit_class),
            (ModuleType, self._visit_module),
            (FunctionType, self._visit_function),
            (CellType, partial(self._visit_slot, vars(CellType)["cell_contents"])),
        ):
            if issubclass(cls, kind):
                return [visitor]
        visitors: list[_Visitor] = [lambda _: [cls]] if self._is_user_class(cls) else []
        if boundaries.is_opaque_type(cls):
            return visitors
        if boundaries.has_base(cls, ("pandas.core.generic.NDFrame",)):
            return [*visitors, self._visit_data_frame]
        if boundaries.has_base(cls, GENERATOR_TYPES):
            return [self._visit_generator]
        if boundaries.has_base(cls, ("tokenizers.Tokenizer",)):
            visitors.append(self._visit_tokenizer)
        if boundaries.has_base(cls, ("torch.utils.data.dataloader.DataLoader",)):
            visitors.append(self._visit_data_loader)
        if cls.__dictoffset__:
            visitors.append(self._visit_attributes)
        visitors += [
            partial(self._visit_slot, descriptor)
            for base in cls.__mro__
            if "__slots__" in vars(base)
            for descriptor in vars(base).values()
            if isinstance(descriptor, MemberDescriptorType)
        ]
        return [*visitors, *self._select_content_visitors(cls)]

    def _select_content_visitors(self, cls: type) -> Iterator[_Visitor]:
        """For the state that is implemented in C."""
        # Lazy modules, parametrizations and `fully_shard` replace the class of an object.
        visit_class_slot = partial(self._visit_slot, vars(object)["__class__"])
        if base := next((base for base in CONTAINER_TYPES if issubclass(cls, base)), None):
            yield partial(self._visit_container, base)
        elif issubclass(cls, tuple):
            yield tuple.__iter__
        elif issubclass(cls, np.ndarray):
            yield self._visit_array
        elif boundaries.has_base(cls, ("torch.Tensor",)):
            yield self._visit_tensor
            if cls is not torch.Tensor:
                yield visit_class_slot
        elif boundaries.has_base(cls, ("torch.nn.modules.module.", "torch.optim.optimizer.")):
            yield from (self._visit_torch_object, visit_class_slot)
        elif not cls.__dictoffset__ or not isinstance(cls.__init__, FunctionType):
            yield self._visit_native_object

    def _add_used_variables(self, code: CodeType) -> None:
        namespace = self._shell.user_ns
        names = find_global_reads(code)
        if names & _NAMESPACE_ACCESSORS:
            names |= namespace.keys() - self._shell.user_ns_hidden.keys()
        self._pending_variables += [(n, namespace[n]) for n in sorted(names) if n in namespace]
        self._add_used_names(code)

    def _add_used_names(self, code: CodeType) -> None:
        """Includes the modules that `code` may import."""
        names = {name for scope in iterate_scopes(code) for name in scope.co_names}
        self._pending_variables += [(n, sys.modules[n]) for n in sorted(names) if n in sys.modules]
        self._used_names |= names

    def _visit_function(self, function: FunctionType) -> Iterable[Any]:
        cells = function.__closure__ or ()
        if function.__globals__ is self._shell.user_ns:
            self._add_used_variables(function.__code__)
        elif boundaries.is_user_namespace(function.__globals__):
            self._add_used_names(function.__code__)
            self._add_namespace(function.__globals__)
            if COPY_MARKER in function.__globals__:  # the rank provides the names that it lacks
                self._add_used_variables(function.__code__)
        else:  # it may be a decorator's wrapper around the user's function
            return filter(callable, [*gc.get_referents(*cells), *vars(function).values()])
        return [*cells, function.__defaults__, function.__kwdefaults__, vars(function)]

    def _visit_module(self, module: ModuleType) -> Iterable[Any]:
        if boundaries.is_user_namespace(namespace := boundaries.get_module_namespace(module)):
            self._add_namespace(namespace)
        return ()

    def _add_namespace(self, namespace: dict[str, Any]) -> None:
        if id(namespace) not in self._visited:
            self._visited[id(namespace)] = namespace
            self._records.append(record := NamespaceRecord(namespace))
            self._pending_variables += [
                (f"{namespace.get('__name__')}.{name}", value)
                for name, value in record.values.items()
                if not name.startswith("__")
            ]

    def _visit_class(self, cls: type) -> Iterable[Any]:
        if not self._is_user_class(cls):
            return ()
        self._records.append(record := NamespaceRecord(cls))
        return [*cls.__bases__, *record.values.values()]

    def _visit_attributes(self, value: Any) -> Iterable[Any]:
        attributes = object.__getattribute__(value, "__dict__")
        owns_resource = not self._is_user_class(type(value)) and any(
            map(self._is_resource_type, map(type, attributes.values()))
        )
        return () if owns_resource else [attributes]

    def _visit_slot(self, descriptor: Any, owner: Any) -> Iterable[Any]:
        self._records.append(record := SlotRecord(owner, descriptor))
        return [record.value]

    def _visit_container(self, base: type, container: Any) -> Iterable[Any]:
        self._containers[base].append(container)
        return ()

    def _visit_native_object(self, value: Any) -> Iterator[Any]:
        if isinstance(getattr(type(value), "__next__", None), WrapperDescriptorType):
            self._records.append(IteratorRecord(value, self._variable))
        elif boundaries.has_base(type(value), ("functools._lru_cache_wrapper",)):
            if not boundaries.is_user_namespace(getattr(value.__wrapped__, "__globals__", {})):
                return
            self._records.append(CacheRecord(value))
        for referent in gc.get_referents(value):
            # Its own containers must stay consistent with the state that cannot be restored.
            yield from gc.get_referents(referent) if type(referent) in (dict, list) else [referent]

    def _visit_generator(self, generator: Any) -> Iterable[Any]:
        self._generators.add_generator(generator, self._variable)
        return ()

    def _visit_tokenizer(self, tokenizer: Any) -> Iterable[Any]:
        with suppress(Exception):  # one with a component in Python cannot be serialized
            self._records.append(TokenizerRecord(tokenizer))
        return ()

    def _visit_data_loader(self, loader: Any) -> Iterable[Any]:
        """Persistent workers have their own copy of the dataset, and their own generators."""
        if getattr(loader, "persistent_workers", False):
            self._records.append(CallbackRecord(partial(detach_persistent_workers, loader)))
        return ()

    def _visit_data_frame(self, frame: Any) -> Iterable[Any]:
        """The trial gets the attributes of a shallow copy, which pandas copies on write."""
        self._records.append(ContainerRecord(dict, [vars(frame)]))
        share_data = CallbackRecord(lambda: vars(frame).update(vars(frame.copy(deep=False))))
        self._records.append(share_data)
        all_series = [frame] if frame.ndim == 1 else [series for _, series in frame.items()]
        columns = [np.asarray(s) for s in all_series if isinstance(s.dtype, np.dtype)]
        self._columns += columns
        return [item for column in columns if column.dtype == object for item in column]

    def _visit_array(self, array: Any) -> Iterable[Any]:
        self._records += self._arrays.add_array(array, self._variable)
        return np.asarray(array).flat if array.dtype == object else ()

    def _visit_tensor(self, tensor: Any) -> Iterable[Any]:
        records: list[Record] = [record := TensorRecord(tensor)]
        storage = tensor.untyped_storage() if has_storage(tensor) else None
        if storage is not None and storage.nbytes() and id(storage) not in self._storages:
            self._storages[id(storage)] = StorageRecord(tensor, self._arrays)
            records.append(self._storages[id(storage)])
        self._records += records
        self._tensor_records += records
        return record.iterate_children()

    def _visit_torch_object(self, value: Any) -> Iterable[Any]:
        if guard := create_usage_guard(value, self._variable):
            self._records.append(guard)
        return ()
