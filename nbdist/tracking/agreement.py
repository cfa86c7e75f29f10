"""Checks that the ranks, which share one run, agree on its name, parameters and loggers."""

import reprlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from nbdist.errors import MismatchError

from .deltas import RunDelta
from .notices import post_notice
from .params import compute_fingerprint
from .run import Run
from .run_params import ParamEdits

_NAME_KEY = object()


class _Missing:
    """The value of a key that one rank lacks."""

    def __repr__(self) -> str:
        return "missing"


def require_equal_arguments(arguments_by_rank: Mapping[int, Mapping[str, Any]]) -> None:
    """Takes the normalized arguments that each rank gave. An omitted one is the first rank's."""
    (first_rank, expected), *other_calls = arguments_by_rank.items()
    for rank, arguments in other_calls:
        for name, value in arguments.items():
            for path, first, other in _find_differences(
                name, expected.get(name, _Missing()), value
            ):
                raise MismatchError(
                    f"start_run() got different arguments: {path} is {_format_value(first)} on "
                    f"rank {first_rank}, but {_format_value(other)} on rank {rank}. All ranks "
                    "share one run, so pass the same value on all, or None on all but rank "
                    f"{first_rank}. Record a number that differs by rank with nbdist.log()."
                )


class EditResolver:
    """Keeps the lowest rank's value where the ranks of a job assign different ones."""

    def __init__(self) -> None:
        self._values: defaultdict[tuple[Run, Any], dict[int, Any]] = defaultdict(dict)
        """By run and by a parameter's key or `_NAME_KEY`, each rank's latest assignment."""

    def record_edits(self, run: Run, rank: int, delta: RunDelta) -> None:
        name_edit = {_NAME_KEY: delta.header.name} if delta.is_renamed else {}
        for key, value in (delta.param_edits.changed | name_edit).items():
            self._values[run, key][rank] = value
        for key in delta.param_edits.removed:
            self._values.pop((run, key), None)

    def resolve_conflicts(self, busy_ranks: Collection[int] = ()) -> set[Run]:
        """Tells the user of each conflict, forgets the edits, and returns the corrected runs.

        The edits of `busy_ranks` remain until their own job ends.
        """
        corrected_runs = set()
        for (run, key), values in list(self._values.items()):
            if not values.keys().isdisjoint(busy_ranks):
                continue
            del self._values[run, key]
            first_rank = min(values)
            first, path = values[first_rank], "name" if key is _NAME_KEY else f"params[{key!r}]"
            if any(any(_find_differences(path, first, value)) for value in values.values()):
                if key is _NAME_KEY:
                    run.name = first
                else:
                    run.param_state.apply_edits(ParamEdits({key: first}, []))
                corrected_runs.add(run)
                post_notice(
                    f"nbdist: run.{path} differs by rank: {_format_value(values)}. The ranks "
                    f"share one run, which keeps the value of rank {first_rank}."
                )
        return corrected_runs


def _format_value(value: Any) -> str:
    return reprlib.Repr(maxstring=80).repr(value)


def _find_differences(path: str, first: Any, other: Any) -> Iterator[tuple[str, Any, Any]]:
    """Ignores the order of a dict's keys, and takes NaN as equal to itself."""
    if first == other:
        return
    if isinstance(first, dict) and isinstance(other, dict):
        for key in first | other:
            values = first.get(key, _Missing()), other.get(key, _Missing())
            yield from _find_differences(f"{path}[{key!r}]", *values)
    elif isinstance(first, list) and isinstance(other, list) and len(first) == len(other):
        for index, values in enumerate(zip(first, other, strict=True)):
            yield from _find_differences(f"{path}[{index}]", *values)
    elif type(first) is not type(other) or compute_fingerprint(first) != compute_fingerprint(other):
        yield path, first, other
