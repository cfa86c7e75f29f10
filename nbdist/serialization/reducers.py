"""Pickling rules that higher layers supply for other libraries' objects."""

from collections.abc import Callable
from typing import Any

type Reducer = Callable[[Any], Any]
"""Like `Pickler.reducer_override`: returns a reduction of its argument, or NotImplemented."""

package_reducers: dict[str, Reducer] = {}
"""By the top-level package of an object's class, the chain of registered reducers."""


def register_reducer(package: str, reducer: Reducer) -> None:
    """Tries `reducer` on instances of the classes of `package`, before the earlier reducers."""
    next_reducer = package_reducers.get(package, lambda _: NotImplemented)

    def reduce_value(value: Any) -> Any:
        reduction = reducer(value)
        return next_reducer(value) if reduction is NotImplemented else reduction

    package_reducers[package] = reduce_value
