"""Compares runs by their parameters: those that differ, and the groups that agree."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from nbdist.tracking.run import Run
from nbdist.tracking.run_filter import KeyPath, flatten_params
from nbdist.tracking.store.stored_points import StoredPoints

from ...formatting import format_numbers_by_key

type FlatParams = Mapping[KeyPath, Any]

_MAX_EXACT_CHARACTERS = 10
_SEED_PATTERN = re.compile(r"(?<![a-z])(?i:seed|random_?state)(?![a-z])|(?<=[a-z])Seed(?![a-z])")


def read_flat_params(run: Run) -> FlatParams:
    """Returns the parameters as they are stored, with secrets hidden."""
    is_stored = isinstance(run.points, StoredPoints)  # redacting again would be slow
    return dict(flatten_params(run.params if is_stored else run.param_state.read_snapshot()))


def list_param_paths(params_by_run: Iterable[FlatParams]) -> list[KeyPath]:
    """Returns the parameters that any run has, in order of first occurrence."""
    return list(dict.fromkeys(path for params in params_by_run for path in params))


def format_param_titles(paths: Collection[KeyPath]) -> dict[KeyPath, str]:
    """Keys are joined by dots, or written as subscripts if two titles would otherwise be equal."""
    names = {path: ".".join(map(str, path)) for path in paths}
    name_counts = Counter(names.values())
    return {
        path: name if name_counts[name] == 1 else "".join(f"[{key!r}]" for key in path)
        for path, name in names.items()
    }


def format_param_values(params_by_run: Sequence[FlatParams], path: KeyPath) -> list[str]:
    """Strings are quoted if different values, such as 1 and "1", would otherwise look equal."""
    texts, reprs = (
        [convert(params[path]) if path in params else "" for params in params_by_run]
        for convert in (str, repr)
    )
    is_ambiguous = len({text.strip() for text in texts}) < len(set(reprs))
    return reprs if is_ambiguous else texts


def format_rounded_param_values(params_by_run: Sequence[FlatParams], path: KeyPath) -> list[str]:
    """Rounds long floats, such as a sweep's samples, to the digits at which they still differ."""
    texts = format_param_values(params_by_run, path)
    floats = {i: value for i, p in enumerate(params_by_run) if type(value := p.get(path)) is float}
    rounded_texts = format_numbers_by_key(floats)
    return [
        rounded_texts.get(index, text) if len(text) > _MAX_EXACT_CHARACTERS else text
        for index, text in enumerate(texts)
    ]


def find_differing_params(params_by_run: Sequence[FlatParams]) -> list[KeyPath]:
    """Returns the parameters that are not equal in all runs, or that some of them lack."""
    return [
        path
        for path in list_param_paths(params_by_run)
        if any(
            _get_identity(params, path) != _get_identity(params_by_run[0], path)
            for params in params_by_run
        )
    ]


def is_seed_param(path: KeyPath) -> bool:
    return bool(_SEED_PATTERN.search(str(path[-1])))


def group_by_params(
    params_by_run: Sequence[FlatParams], titles: Mapping[KeyPath, str]
) -> dict[str, list[int]]:
    """Returns the indices of the runs that agree in the parameters of `titles`, by a label."""
    indices_by_identity: dict[tuple[Any, ...], list[int]] = {}
    for index, params in enumerate(params_by_run):
        identity = tuple(_get_identity(params, path) for path in titles)
        indices_by_identity.setdefault(identity, []).append(index)
    texts = {path: format_param_values(params_by_run, path) for path in titles}
    groups = {}
    for indices in indices_by_identity.values():
        first = indices[0]
        label = ", ".join(
            f"{title}={texts[path][first]}" if path in params_by_run[first] else f"no {title}"
            for path, title in titles.items()
        )
        groups[label or "all runs"] = indices
    return groups


def _get_identity(params: FlatParams, path: KeyPath) -> object:
    """Is hashable. 1 equals 1.0 but not True, NaN equals NaN, and a missing value is not None."""
    if path not in params:
        return None
    value = params[path]
    return value if type(value) in (int, float) and value == value else repr(value)
