"""Finds a class's instances, and redirects references to objects."""

import functools
import gc
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any
from weakref import WeakValueDictionary

from nbdist.system.import_hook import call_after_import

_instances_by_class: dict[type, WeakValueDictionary[int, Any]] = {}
_classes_with_earlier_instances: set[type] = set()
_is_heap_frozen = False
_frozen_instances: dict[type, list[Any]] = {}
"""What `freeze_heap` hides from a scan. Not weak, since torch cannot swap such a tensor."""


def track_instances(path: str) -> None:
    """Lets `find_instances` skip the heap scan for "module:Class". Does not import the module.

    It adds a `__new__`, which copying and unpickling call too, as do subclasses that skip the base
    class's `__init__`. If the module is already imported, one scan finds the earlier instances.
    """
    module_name, _, class_name = path.partition(":")
    is_imported = module_name in sys.modules

    def patch_class(module: ModuleType) -> None:
        cls = getattr(module, class_name)
        instances = _instances_by_class[cls] = WeakValueDictionary()
        if is_imported:
            _classes_with_earlier_instances.add(cls)

        @functools.wraps(cls.__init__, assigned=())  # for `inspect.signature(cls)`
        def create_instance(subclass: Any, /, *args: Any, **kwargs: Any) -> Any:
            create = super(cls, subclass).__new__
            is_default = create is object.__new__
            instance = create(subclass) if is_default else create(subclass, *args, **kwargs)
            instances[id(instance)] = instance
            return instance

        cls.__new__ = staticmethod(create_instance)

    call_after_import(module_name, patch_class)


def find_instances[T](cls: type[T]) -> list[T]:
    """Returns the live instances of `cls`. Unless it is tracked, the time grows with the heap."""
    if (instances := _instances_by_class.get(cls)) is None:
        return _scan_heap(cls)
    if cls in _classes_with_earlier_instances:
        instances.update({id(value): value for value in _scan_heap(cls)})
        _classes_with_earlier_instances.remove(cls)
    return list(instances.values())


@contextmanager
def freeze_heap() -> Iterator[None]:
    """Limits scans to the block's objects, and frees its reference cycles at its exit.

    With torch loaded, a scan or a collection of the whole heap takes 0.1 s. Earlier instances are
    found by one such scan, which serves all blocks until `forget_frozen_instances`.
    """
    global _is_heap_frozen
    gc.collect(1)  # or the garbage between blocks would be frozen again and again
    gc.freeze()
    _is_heap_frozen = True
    try:
        yield
    finally:
        if _is_heap_frozen:
            gc.collect()
            _unfreeze_heap()


def forget_frozen_instances() -> None:
    """Must precede code outside `freeze_heap` that creates or drops instances."""
    _frozen_instances.clear()


def _unfreeze_heap() -> None:
    global _is_heap_frozen
    _is_heap_frozen = False
    gc.unfreeze()


def _scan_heap[T](cls: type[T]) -> list[T]:
    instances = _list_unfrozen_instances(cls)
    if not _is_heap_frozen:
        return instances
    if cls not in _frozen_instances:
        _unfreeze_heap()
        ids = set(map(id, instances))
        _frozen_instances[cls] = [v for v in _list_unfrozen_instances(cls) if id(v) not in ids]
    return _frozen_instances[cls] + instances


def _list_unfrozen_instances[T](cls: type[T]) -> list[T]:
    """`isinstance` would match and evaluate proxies."""
    return [value for value in gc.get_objects() if issubclass(type(value), cls)]


def replace_references(pairs: Sequence[tuple[object, object]], *containers: object) -> None:
    """Replaces each pair's first object by its second in all lists, dicts and attributes.

    `containers` are searched too, since the collector omits those that `gc.freeze` has frozen.
    """
    replacements = {id(original): replacement for original, replacement in pairs}

    def replace_value(value: Any) -> Any:
        return replacements.get(id(value), value)

    for owner in [*gc.get_referrers(*(original for original, _ in pairs)), *containers]:
        items = owner if isinstance(owner, dict) else getattr(owner, "__dict__", None)
        if isinstance(owner, list):
            owner[:] = map(replace_value, owner)
        elif isinstance(items, dict) and items is not replacements:
            entries = [(replace_value(key), replace_value(value)) for key, value in items.items()]
            if not replacements.keys().isdisjoint(map(id, items)):
                items.clear()
            for key, value in entries:
                items[key] = value
