"""Pickles classes by value, so that the active `Receiver` decides what changes in existing ones."""

from collections.abc import Callable
from enum import EnumType
from typing import Any

from nbdist.compat.cloudpickle import (
    add_skeleton_slots,
    find_tracked_class,
    get_class_attributes,
    omit_abc_registry,
    set_skeleton_members,
)

from .annotations import capture_annotations
from .cell_classes import ClassKey, class_keys, find_cell_class
from .receiver import (
    RECEIVED_ATTRIBUTES,
    Namespace,
    get_main_namespace,
    get_receiver,
    resident_classes,
)


def reduce_class(cls: type, base_reduction: Any, is_named: bool) -> Any:
    """Adapts cloudpickle's `base_reduction` of `cls`.

    `is_named` means that the user transfers the class itself, and not only an instance of it.
    """
    if len(base_reduction) < 6:  # not pickled by value
        return base_reduction
    create_skeleton, arguments, state, *_ = base_reduction
    attributes = get_class_attributes(state)
    if RECEIVED_ATTRIBUTES not in vars(cls):
        resident_classes.add(cls)
    for name in RECEIVED_ATTRIBUTES, "__classdictcell__", "__annotations_cache__":
        attributes.pop(name, None)
    if slots := attributes.get("__slots__"):
        add_skeleton_slots(arguments, slots)
    if annotate := capture_annotations(cls):
        attributes["__annotate_func__"] = annotate
    members: Any = cls.__members__ if isinstance(cls, EnumType) else {}
    if members:
        set_skeleton_members(arguments, {name: member.value for name, member in members.items()})
        attributes = {name: value for name, value in attributes.items() if name not in members}
    member_states = {name: vars(member) for name, member in members.items()}
    is_global = get_main_namespace().get(cls.__name__) is cls
    return (
        _find_or_create_class,
        (create_skeleton, arguments, class_keys.get(cls)),
        (attributes, member_states, is_named, is_global),
        None,
        None,
        _set_class_state,
    )


def _find_or_create_class(
    create_skeleton: Callable[..., type], arguments: tuple[Any, ...], key: ClassKey | None
) -> type:
    """cloudpickle would always create a class, and so call `__init_subclass__` with a duplicate."""
    cls = find_tracked_class(arguments)
    if key and get_receiver().prefers_own_classes:
        own_class = find_cell_class(key)
        cls = cls if own_class is None else own_class
    if cls is None:
        cls = create_skeleton(*arguments)
        if key:
            class_keys[cls] = key
    return cls


def _set_class_state(cls: Any, state: tuple[Namespace, dict[str, Namespace], bool, bool]) -> None:
    attributes, member_states, is_named, is_global = state
    if is_global:
        get_receiver().update_class_variable(cls)
    if cls in resident_classes or RECEIVED_ATTRIBUTES in vars(cls):
        get_receiver().update_class(cls, omit_abc_registry(attributes), is_named)
    else:
        get_receiver().add_class(cls, attributes)
        for name, member_state in member_states.items():  # what the enum's `__init__` assigned
            vars(cls[name]).update(member_state)
