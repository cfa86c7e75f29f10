"""Optuna has no public way to read a study's storage, or to end a grid outside `optimize`."""

from collections.abc import Iterator
from contextlib import contextmanager

lazy import optuna


def has_persistent_storage(study: optuna.Study) -> bool:
    """Whether a copy of `study` in another process shares its trials."""
    storage = getattr(study._storage, "_backend", study._storage)  # a database is behind a cache
    if isinstance(storage, optuna.storages.RDBStorage):
        url = storage.engine.url
        return url.get_backend_name() != "sqlite" or url.database not in (None, "", ":memory:")
    return not isinstance(storage, optuna.storages.InMemoryStorage)


@contextmanager
def allow_study_stop(study: optuna.Study) -> Iterator[None]:
    """An exhaustive sampler calls `Study.stop` in its last `tell`, which would raise."""
    study._thread_local.in_optimize_loop = True
    try:
        yield
    finally:
        study._thread_local.in_optimize_loop = False
