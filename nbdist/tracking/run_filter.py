"""Selects runs by name, status, parameters and sweep."""

import fnmatch
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, get_args

from .params import normalize_params
from .run import Run, Status

_FLOAT32_ROUNDING = 2**-24

type KeyPath = tuple[Any, ...]
"""The keys that lead to a value in nested parameters."""


class RunFilter:
    """The arguments of `runs()`, validated."""

    def __init__(
        self,
        name: str | None,
        status: str | Iterable[str] | None,
        params: Mapping[str, Any] | None,
        sweep: object = None,
    ) -> None:
        if not isinstance(name, str | None):
            raise TypeError(f"name must be a str, such as 'resnet*', got {type(name).__name__}")
        if isinstance(params, str):
            raise TypeError(f"params must be a dict, such as {{'lr': 0.1}}, got {params!r}")
        if not isinstance(sweep_id := getattr(sweep, "id", sweep), str | None):
            raise TypeError(f"sweep must be a sweep or its id, got {type(sweep).__name__}")
        self._sweep_id = sweep_id and sweep_id.strip().casefold()
        self._name = None if name is None else name.strip().casefold()
        self._statuses = None if status is None else _parse_statuses(status)
        self._params = _index_params(normalize_params(params))

    def match_run(self, run: Run) -> bool:
        if self._statuses is not None and run.status not in self._statuses:
            return False
        if self._sweep_id not in (None, run.sweep and run.sweep.id.casefold()):
            return False
        if self._name is not None:
            name = str(run.name).strip().casefold()
            if name != self._name and not fnmatch.fnmatchcase(name, self._name):
                return False
        params = _index_params(run.params) if self._params else {}
        return all(
            key in params and _are_equal(params[key], value) for key, value in self._params.items()
        )


def flatten_params(
    params: Mapping[Any, Any], prefix: KeyPath = ()
) -> Iterator[tuple[KeyPath, Any]]:
    for key, value in params.items():
        if isinstance(value, Mapping) and value:
            yield from flatten_params(value, (*prefix, key))
        else:
            yield (*prefix, key), value


def _index_params(params: Any) -> dict[str, Any]:
    """An open run's parameters may be any object that the user has assigned."""
    params = normalize_params(params)
    return {".".join(map(str, path)): value for path, value in flatten_params(params)}


def _are_equal(first: Any, other: Any) -> bool:
    """Takes a list as equal to a tuple, NaN as equal to itself, and 0.1 as its float32."""
    if (
        isinstance(first, float)
        and isinstance(other, float)
        and math.isclose(first, other, rel_tol=_FLOAT32_ROUNDING)
    ):
        return True
    if isinstance(first, list | tuple) and isinstance(other, list | tuple):
        return len(first) == len(other) and all(map(_are_equal, first, other))
    return bool(first == other or (first != first and other != other))


def _parse_statuses(status: str | Iterable[str]) -> set[str]:
    choices = get_args(Status.__value__)
    is_collection = isinstance(status, Iterable) and not isinstance(status, str)
    text = " ".join(map(str, status)) if is_collection else str(status)
    statuses = re.findall(r"[^\s,|]+", text.lower()) or [text]
    for unknown in set(statuses).difference(choices):
        raise ValueError(f"status must be one of {', '.join(choices)}; got {unknown!r}")
    return set(statuses)
