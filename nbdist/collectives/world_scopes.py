"""Lets higher layers swap their per-world state for a job that has its own world."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

type ScopeFactory = Callable[[], AbstractContextManager[object]]

_factories: list[ScopeFactory] = []
_entered_scopes: ExitStack | None = None


def register_world_scope(factory: ScopeFactory) -> None:
    """Has `factory()` entered around the task of each job that has its own world.

    It is entered after `current_world` has become the job's, and exited before that is restored.
    A module that is first imported within such a job has its scope entered at once.
    """
    _factories.append(factory)
    if _entered_scopes is not None:
        _entered_scopes.enter_context(factory())


@contextmanager
def enter_world_scopes() -> Iterator[None]:
    """Enters every registered scope, in the order of registration."""
    global _entered_scopes
    with ExitStack() as scopes:
        factories, _entered_scopes = list(_factories), scopes
        try:
            for factory in factories:
                scopes.enter_context(factory())
            yield
        finally:
            _entered_scopes = None
