"""cloudpickle's undocumented internals: what it pickles by value, and how it reduces classes."""

from types import FunctionType
from typing import Any

from cloudpickle import cloudpickle


def is_pickled_by_reference(function: FunctionType) -> bool:
    """Whether `function` is importable, and not subject to `register_pickle_by_value`."""
    return bool(cloudpickle._should_pickle_by_reference(function))


def find_tracked_class(skeleton_arguments: tuple[Any, ...]) -> type | None:
    """The class of this process that a reduction's `skeleton_arguments` identify, if it exists."""
    cls: type | None = cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.get(skeleton_arguments[-2])
    return cls


def get_class_id(cls: type) -> str | None:
    """None unless `cls` was pickled or unpickled by value."""
    class_id: str | None = cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS.get(cls)
    return class_id


def find_class_by_id(class_id: str) -> type:
    cls: type = cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID[class_id]
    return cls


def add_skeleton_slots(skeleton_arguments: tuple[Any, ...], slots: Any) -> None:
    """Gives the unpickled class `__slots__`. cloudpickle assigns them too late to take effect."""
    if isinstance(skeleton_arguments[0], type):  # an enum has other arguments
        skeleton_arguments[3]["__slots__"] = slots


def set_skeleton_members(skeleton_arguments: tuple[Any, ...], values: dict[str, Any]) -> None:
    """Replaces the members of an unpickled enum. cloudpickle omits aliases and composite flags."""
    skeleton_arguments[3].clear()
    skeleton_arguments[3].update(values)


def get_class_attributes(class_state: Any) -> dict[str, Any]:
    """Extracts the attributes from the state with which cloudpickle pickles a class by value."""
    attributes: dict[str, Any] = class_state[0]
    return attributes


def initialize_class(skeleton: type, attributes: dict[str, Any]) -> None:
    """Assigns the result of `get_class_attributes` to a class that was just unpickled."""
    cloudpickle._class_setstate(skeleton, (attributes, {}))


def omit_abc_registry(attributes: dict[str, Any]) -> dict[str, Any]:
    """Drops the one entry of `get_class_attributes` that is not the value of an attribute."""
    return {name: value for name, value in attributes.items() if name != "_abc_impl"}
