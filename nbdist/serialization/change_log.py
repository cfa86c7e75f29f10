"""Reversible assignments to namespaces and classes."""

from typing import Any

type Target = dict[str, Any] | type

ABSENT: Any = object()
"""The value of a name that is not bound."""


class ChangeLog:
    """Makes assignments, and records them so that they can be undone and redone."""

    def __init__(self) -> None:
        self._changes: list[tuple[Target, str, Any, Any]] = []

    def assign_value(self, target: Target, name: str, value: Any) -> None:
        self._changes.append((target, name, get_binding(target, name), value))
        set_binding(target, name, value)

    def undo_changes(self) -> None:
        """Skips the names that other code has rebound in the meantime."""
        for target, name, old_value, new_value in reversed(self._changes):
            if get_binding(target, name) is new_value:
                set_binding(target, name, old_value)

    def redo_changes(self) -> None:
        for target, name, _, new_value in self._changes:
            set_binding(target, name, new_value)


def get_binding(target: Target, name: str) -> Any:
    """Ignores inherited attributes, and does not invoke descriptors."""
    return (target if isinstance(target, dict) else vars(target)).get(name, ABSENT)


def set_binding(target: Target, name: str, value: Any) -> None:
    """Unbinds `name` if `value` is `ABSENT`."""
    if isinstance(target, dict):
        if value is ABSENT:
            target.pop(name, None)
        else:
            target[name] = value
    elif value is not ABSENT:
        setattr(target, name, value)
    elif name in vars(target):
        delattr(target, name)
