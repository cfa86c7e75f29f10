"""Names the variable that fails to unpickle, among several that share one pickle."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from nbdist.errors import NbdistError

_current_name = ContextVar("current_name", default="")


class VariableUnpicklingError(NbdistError):
    """Its message is the variable's name, a colon and the cause."""


@dataclass
class _NameMarker:
    """Unpickling it records that the variable `name` follows, or none if that is empty."""

    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _set_current_name, (self.name,)


def _set_current_name(name: str) -> None:
    _current_name.set(name)


def mark_variables(variables: Mapping[str, Any]) -> list[tuple[Any, ...]]:
    """Returns what to pickle instead of `variables`. `unmark_variables` is the inverse."""
    return [(_NameMarker(name), name, value, _NameMarker("")) for name, value in variables.items()]


def unmark_variables(items: list[tuple[Any, ...]]) -> dict[str, Any]:
    return {name: value for _, name, value, _ in items}


@contextmanager
def identify_failed_variable() -> Iterator[None]:
    """Raises `VariableUnpicklingError` if the context fails because of a marked variable."""
    token = _current_name.set("")
    try:
        yield
    except Exception as error:
        # Peers, allocators and devices raise these, and a later attempt may succeed.
        is_transient = isinstance(error, RuntimeError | MemoryError)
        if not _current_name.get() or (is_transient and not isinstance(error, RecursionError)):
            raise
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise VariableUnpicklingError(f"{_current_name.get()}: {cause}") from error
    finally:
        _current_name.reset(token)
