"""How a rank receives the functions and classes of a push, and of `Cluster.run`.

Unpickling may run users' code, such as `__setstate__`, which needs its globals. Changes are
therefore made at once and undone afterwards, and a push redoes them when all ranks have succeeded.
"""

import builtins
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from .change_log import ABSENT, ChangeLog, get_binding, set_binding
from .immutability import is_equivalent, is_immutable, is_lazy_import
from .receiver import (
    COPY_MARKER,
    RECEIVED_ATTRIBUTES,
    FunctionGlobals,
    Namespace,
    Origin,
    RankFallback,
    Receiver,
    implicit_variables,
    is_attribute_rebound,
    is_method,
    resident_classes,
)


class _ReversibleReceiver(Receiver):
    prefers_own_classes = True

    def __init__(self, rank_namespace: Namespace) -> None:
        self._rank_namespace = rank_namespace
        self._changes = ChangeLog()
        self._class_updates: list[tuple[type, Namespace, bool]] = []
        """Deferred until it is known which classes are the values of globals."""
        self._referenced_classes: set[type] = set()

    def update_class(self, cls: type, attributes: Namespace, is_named: bool) -> None:
        self._class_updates.append((cls, attributes, is_named))

    def _add_references(self, values: Iterable[Any]) -> None:
        for value in values:
            if issubclass(type(value), type):
                self._referenced_classes.update(value.__mro__)

    def _is_refreshed(self, cls: type, name: str, value: Any) -> bool:
        """Whether an attribute follows the sender's even if only an instance is transferred."""
        is_owned_by_rank = cls in resident_classes and not is_method(value)
        return not is_owned_by_rank and not is_attribute_rebound(cls, name)


class PushReceiver(_ReversibleReceiver):
    """Gives a notebook's functions the rank's namespace as their globals."""

    def __init__(self, rank_namespace: Namespace) -> None:
        super().__init__(rank_namespace)
        self._new_classes: list[type] = []
        self._kept_names: set[str] = set()

    @contextmanager
    def stage_changes(self) -> Iterator[None]:
        """The context in which to unpickle. It leaves the rank's variables and classes intact."""
        try:
            with self.enter_scope():
                yield
            for update in self._class_updates:
                self._apply_class_update(*update)
        finally:
            self._changes.undo_changes()

    def commit_changes(self, pushed_names: Iterable[str]) -> list[str]:
        """Applies the staged changes, except to `pushed_names`, which the caller assigns.

        Returns:
            The names whose values stay the rank's, although the sender's may differ.
        """
        pushed_variables = {name: get_binding(self._rank_namespace, name) for name in pushed_names}
        self._changes.redo_changes()
        resident_classes.update([*self._new_classes, *(cls for cls, *_ in self._class_updates)])
        for name, value in pushed_variables.items():
            set_binding(self._rank_namespace, name, value)
        for name, value in list(implicit_variables.items()):
            if name in pushed_variables or get_binding(self._rank_namespace, name) is not value:
                del implicit_variables[name]
        return sorted(self._kept_names - pushed_variables.keys())

    def create_globals(self, origin: Origin, module_attributes: Namespace) -> Namespace:
        if origin == "module":
            return super().create_globals(origin, module_attributes)
        return self._rank_namespace

    def add_globals(self, namespace: Namespace, used: FunctionGlobals) -> None:
        if used.origin == "module":
            return super().add_globals(namespace, used)
        for name, error in used.errors.items():
            if name not in namespace:
                raise TypeError(
                    f"the pushed code uses the global {name!r}, which cannot be pickled: {error}. "
                    f"Define {name!r} on the ranks, and push again."
                )
            self._kept_names.add(name)
        # The globals of a pulled function are an old copy of a rank's, so they replace nothing.
        is_current = used.origin == "main"
        if is_current:
            self._add_references(used.values.values())
        for name, value in used.values.items():
            self._receive_global(name, value, is_current)
        return None

    def update_class_variable(self, cls: type) -> None:
        # An earlier definition under that name would fail `isinstance` and `mode is Mode.TRAIN`.
        if isinstance(self._rank_namespace.get(cls.__name__), type):
            self._receive_global(cls.__name__, cls, is_current=True)

    def _receive_global(self, name: str, value: Any, is_current: bool) -> None:
        rank_value = get_binding(self._rank_namespace, name)
        if rank_value is value:
            return
        if rank_value is ABSENT or (
            is_current and rank_value is implicit_variables.get(name, ABSENT)
        ):
            self._changes.assign_value(self._rank_namespace, name, value)
            self._changes.assign_value(
                implicit_variables, name, value if is_immutable(value) else ABSENT
            )
        elif is_current:
            self._record_kept_value(name, rank_value, value)

    def add_class(self, cls: type, attributes: Namespace) -> None:
        super().add_class(cls, attributes)
        self._new_classes.append(cls)

    def _apply_class_update(self, cls: type, attributes: Namespace, is_named: bool) -> None:
        received = dict(vars(cls).get(RECEIVED_ATTRIBUTES, {}))
        is_referenced = cls in self._referenced_classes
        for name in received.keys() - attributes.keys():  # the sender has deleted these
            if is_named and not is_attribute_rebound(cls, name):
                self._changes.assign_value(cls, name, ABSENT)
                del received[name]
        for name, value in attributes.items():
            rank_value = get_binding(cls, name)
            if (
                is_named
                or self._is_refreshed(cls, name, value)
                or (
                    is_referenced
                    and not is_attribute_rebound(cls, name)
                    and is_immutable(rank_value)
                )
            ):
                self._changes.assign_value(cls, name, value)
                received[name] = value
            elif is_referenced and not name.startswith("_") and not is_method(value):
                self._record_kept_value(f"{cls.__name__}.{name}", rank_value, value)
        self._changes.assign_value(cls, RECEIVED_ATTRIBUTES, received)

    def _record_kept_value(self, name: str, rank_value: Any, value: Any) -> None:
        if not is_lazy_import(rank_value) and not is_equivalent(rank_value, value):
            self._kept_names.add(name)


class CallReceiver(_ReversibleReceiver):
    """Gives a notebook's functions private globals: the sender's, and the rest from the rank."""

    def __init__(self, rank_namespace: Namespace) -> None:
        super().__init__(rank_namespace)
        self._missing_globals: list[tuple[Namespace, str]] = []

    def prepare_globals(self, namespace: Namespace, missing_names: list[str]) -> None:
        # Plain builtins are faster, so only code that needs the fallback gets it.
        names = [n for n in missing_names if n in self._rank_namespace or n not in vars(builtins)]
        if names and COPY_MARKER in namespace:
            namespace["__builtins__"] = RankFallback(self._rank_namespace)
            self._missing_globals += [(namespace, name) for name in names]

    def add_globals(self, namespace: Namespace, used: FunctionGlobals) -> None:
        super().add_globals(namespace, used)
        self._add_references(used.values.values())

    def find_rank_variables(self) -> set[str]:
        """Returns the names of the rank's variables and classes that the received code uses."""
        class_ids = {id(cls) for cls, *_ in self._class_updates}
        return {name for _, name in self._missing_globals} | {
            name for name, value in self._rank_namespace.items() if id(value) in class_ids
        }

    @contextmanager
    def enter_call(self, arguments: Iterable[Any]) -> Iterator[None]:
        """The context of the call, in which the rank's classes have the sender's definitions.

        On exit, the call's `global` assignments to the rank's variables are copied to the rank.
        """
        self._add_references(arguments)
        try:
            for cls, attributes, is_named in self._class_updates:
                is_referenced = is_named or cls in self._referenced_classes
                for name, value in attributes.items():
                    if self._is_refreshed(cls, name, value) or (
                        is_referenced and not is_method(value)
                    ):
                        self._changes.assign_value(cls, name, value)
            yield
        finally:
            self._changes.undo_changes()
            for namespace, name in self._missing_globals:
                if name in namespace and name in self._rank_namespace:
                    self._rank_namespace[name] = namespace.pop(name)


class TrialReceiver(CallReceiver):
    """Gives a notebook's functions the rank's namespace, so that all see what a trial assigns.

    The caller restores that namespace, both after unpickling and after each trial.
    """

    def __init__(self, rank_namespace: Namespace) -> None:
        super().__init__(rank_namespace)
        self.variables: Namespace = {}
        """The sender's globals, which hide the rank's during a trial."""

    def create_globals(self, origin: Origin, module_attributes: Namespace) -> Namespace:
        if origin == "main":
            return self._rank_namespace
        return super().create_globals(origin, module_attributes)

    def add_globals(self, namespace: Namespace, used: FunctionGlobals) -> None:
        super().add_globals(namespace, used)
        if namespace is self._rank_namespace:
            self.variables |= used.values

    def enter_trial(self, arguments: Iterable[Any]) -> AbstractContextManager[None]:
        """Like `enter_call`, but may be entered any number of times."""
        self._rank_namespace.update(self.variables)
        self._changes = ChangeLog()
        return self.enter_call(arguments)
