"""Decides which globals an unpickled function gets, and what unpickling changes in a class.

cloudpickle identifies a class across processes, so a class may arrive where it already exists.
"""

import builtins
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal

from nbdist.compat.cloudpickle import initialize_class, omit_abc_registry

from .change_log import ABSENT, get_binding

type Namespace = dict[str, Any]
type Origin = Literal["main", "copy", "module"]
"""What a function's globals were: the sender's `__main__`, a copy of one, or anything else."""

COPY_MARKER = "__nbdist_copy__"
"""A key of the globals that were copied from a `__main__`."""
RECEIVED_ATTRIBUTES = "__nbdist_received__"
"""The class attribute that holds the attributes as they arrived. They may reference the class, so
a weak dictionary would never release it."""

resident_classes: weakref.WeakSet[type] = weakref.WeakSet()
"""The classes whose methods use this process's own globals: defined here, pushed or restored."""
implicit_variables: Namespace = {}
"""The immutable values that a push put in `__main__` only because its functions use them."""
pushed_checksums: dict[str, int] = {}
"""By name, of the values that a push gave all ranks, and that no cell has assigned since."""


@dataclass
class FunctionGlobals:
    """The globals that one function uses."""

    origin: Origin
    values: Namespace
    missing_names: list[str]
    """The names that the sender does not have, including those of builtins."""
    implicit_names: list[str]
    """The names in `values` that are among the sender's `implicit_variables`."""
    errors: dict[str, str]
    """By name, why a global of a push could not be pickled. The ranks must have their own."""


class RankFallback(dict[str, Any]):
    """A `__builtins__` that also provides the current values of the rank's variables.

    `in` does not find those, so torch.compile breaks its graph and does not take them for builtins.
    """

    def __init__(self, rank_namespace: Namespace) -> None:
        super().__init__((n, v) for n, v in vars(builtins).items() if n not in rank_namespace)
        self.rank_namespace = rank_namespace

    def __missing__(self, name: str) -> Any:
        return self.rank_namespace[name]


class Receiver:
    """The default policy, for pulls and collectives: functions get private copies of globals."""

    prefers_own_classes = False
    """Whether a class that another rank's cell defined becomes this rank's of the same cell."""

    @contextmanager
    def enter_scope(self) -> Iterator[None]:
        """Applies this policy to what is unpickled in the context."""
        with _active_receiver.set(self):
            yield

    def create_globals(self, origin: Origin, module_attributes: Namespace) -> Namespace:
        """Returns the `__globals__` of all functions that share a namespace in the sender."""
        marker = {} if origin == "module" else {COPY_MARKER: True}
        return {**module_attributes, **marker, "__builtins__": vars(builtins)}

    def prepare_globals(self, namespace: Namespace, missing_names: list[str]) -> None:
        """Called before a function is created, with the names that its sender does not have."""

    def add_globals(self, namespace: Namespace, used: FunctionGlobals) -> None:
        """`namespace` is a result of `create_globals`."""
        namespace.update(used.values)

    def add_class(self, cls: type, attributes: Namespace) -> None:
        """Completes a class that this process did not have."""
        initialize_class(cls, attributes)
        setattr(cls, RECEIVED_ATTRIBUTES, omit_abc_registry(attributes))

    def update_class_variable(self, cls: type) -> None:
        """Called for a class that the sender's `__main__` holds under the class's own name."""

    def update_class(self, cls: type, attributes: Namespace, is_named: bool) -> None:
        """`is_named` means that the user transfers `cls` itself, and not only an instance."""
        for name, value in attributes.items():
            if cls in resident_classes:  # its methods must keep their globals
                if is_named and not is_method(value) and not name.startswith("_"):
                    setattr(cls, name, value)
            elif is_named or (is_method(value) and not is_attribute_rebound(cls, name)):
                setattr(cls, name, value)
                vars(cls)[RECEIVED_ATTRIBUTES][name] = value


class RestoreReceiver(Receiver):
    """The policy after a restart: the old rank's globals become those of the new rank."""

    def create_globals(self, origin: Origin, module_attributes: Namespace) -> Namespace:
        if origin == "main":
            return get_main_namespace()
        return super().create_globals(origin, module_attributes)

    def add_globals(self, namespace: Namespace, used: FunctionGlobals) -> None:
        super().add_globals(namespace, used)
        implicit_variables.update({name: used.values[name] for name in used.implicit_names})

    def add_class(self, cls: type, attributes: Namespace) -> None:
        initialize_class(cls, attributes)
        resident_classes.add(cls)


_active_receiver: ContextVar[Receiver | None] = ContextVar("active_receiver", default=None)


def get_receiver() -> Receiver:
    return _active_receiver.get() or Receiver()


def get_main_namespace() -> Namespace:
    return vars(sys.modules["__main__"])


def is_method(attribute: Any) -> bool:
    """True for any descriptor, such as a property."""
    return hasattr(type(attribute), "__get__")


def is_attribute_rebound(cls: type, name: str) -> bool:
    """Whether this process has assigned or deleted the attribute since it arrived."""
    return get_binding(cls, name) is not vars(cls).get(RECEIVED_ATTRIBUTES, {}).get(name, ABSENT)
