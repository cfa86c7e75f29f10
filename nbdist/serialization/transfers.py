"""Pickling rules that hold for one transfer only, such as a pull or a restart."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace
from typing import Any

from .payload import SerializedPayload, serialize_objects
from .pickling import Pickler, transfer_reducer
from .reducers import Reducer
from .streams import Endpoint


class ReducedObjects(dict[str, Any]):
    """Objects by name, which `serialize_result` pickles with the rules of `reducer`.

    An `endpoint` replaces the sender's own, for a receiver that cannot reach that.
    """

    def __init__(
        self, objects: Mapping[str, Any], reducer: Reducer, endpoint: Endpoint | None = None
    ) -> None:
        super().__init__(objects)
        self.endpoint = endpoint
        self.reducer = reducer


def skip_reduction(_value: object) -> Any:
    """The reducer that has no rules."""
    return NotImplemented


@contextmanager
def use_reducer(reducer: Reducer) -> Iterator[None]:
    """Gives `reducer` precedence over all other pickling rules."""
    with transfer_reducer.set(reducer):
        yield


@contextmanager
def serialize_result(objects: Mapping[str, Any], endpoint: Endpoint) -> Iterator[SerializedPayload]:
    """Like `serialize_objects`, but applies the rules of `ReducedObjects`."""
    endpoint = getattr(objects, "endpoint", None) or endpoint
    with ExitStack() as stack:
        with use_reducer(getattr(objects, "reducer", skip_reduction)):
            payload = stack.enter_context(serialize_objects(objects, endpoint))
        del objects  # the payload may stay open until the next job
        yield payload


def visit_objects(value: object, reducer: Reducer) -> None:
    """Calls `reducer` on the objects that `value` reaches, as pickling it would."""
    # The transfer itself reports a value that cannot be pickled.
    with use_reducer(reducer), suppress(Exception):
        Pickler(SimpleNamespace(write=lambda _: None), lambda _: None).dump(value)
