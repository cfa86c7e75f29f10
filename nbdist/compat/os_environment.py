"""Reads the environment cheaply, since every job does so in the kernel and on each rank.

Iterating `os.environ` decodes each variable in Python. Its undecoded data is `posix.environ`.
"""

import functools
import os
import posix
from collections.abc import Callable, Mapping


def cache_by_environment[T](compute: Callable[[Mapping[str, str]], T]) -> Callable[[], T]:
    """Calls `compute` with a copy of `os.environ`, and again only once that has changed."""

    @functools.lru_cache(maxsize=1)
    def compute_result(variables: tuple[tuple[bytes, bytes], ...]) -> T:
        return compute({os.fsdecode(name): os.fsdecode(value) for name, value in variables})

    return lambda: compute_result(tuple(posix.environ.copy().items()))


@cache_by_environment
def get_environment_snapshot(variables: Mapping[str, str]) -> Mapping[str, str]:
    """Returns a copy of `os.environ`, which is the same object for as long as that is unchanged."""
    return variables
