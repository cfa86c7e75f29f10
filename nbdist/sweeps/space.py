"""A sweep's space: the values that each parameter may take."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, MappingView, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any

from nbdist.tracking.params import normalize_params
from nbdist.tracking.redaction import redact_value

MAX_GRID_SIZE = 100_000
_EXAMPLE = "{'lr': nbdist.Uniform(1e-4, 1e-1, log=True), 'width': [32, 64]}"

type Point = tuple[float, ...]
"""For each dimension, the index of a choice or the value of a `Uniform`."""


@dataclass(frozen=True)
class Uniform:
    """An interval from which a sweep draws a parameter. It includes both bounds.

    Args:
        low: The lower bound.
        high: The upper bound.
        log: Whether each order of magnitude is equally likely, as suits a learning rate.
        integer: Whether the values are integers. Otherwise they are floats, whatever the bounds.

    Example:
        space = {"lr": nbdist.Uniform(1e-4, 1e-1, log=True), "depth": range(2, 9)}
        nbdist.run_sweep(train, space, trial_count=40, minimize="val_loss")
    """

    low: float
    high: float
    _: KW_ONLY
    log: bool = False
    integer: bool = False

    def __post_init__(self) -> None:
        for name in "low", "high":
            bound = getattr(self, name)
            if isinstance(bound, bool) or not isinstance(bound, Real):
                raise TypeError(f"Uniform's {name} must be a number, got {bound!r}")
            if not math.isfinite(bound):
                raise ValueError(f"Uniform's {name} must be finite, got {bound!r}")
        if self.low >= self.high:
            raise ValueError(f"Uniform needs low < high, got low={self.low}, high={self.high}")
        if self.log and self.low <= 0:
            raise ValueError(f"Uniform with log=True needs low > 0, got low={self.low}")
        if self.integer and (self.low % 1 or self.high % 1):
            raise ValueError(
                f"Uniform with integer=True needs whole bounds, got {self.low} and {self.high}"
            )


class Space:
    """The user's dict, validated. Its grid is ordered like nested loops, the last key innermost.

    It holds values as a run's `params` do, so a supervisor process needs no user's class.
    """

    def __init__(self, space: Mapping[str, Any]) -> None:
        if not isinstance(space, Mapping):
            raise TypeError(f"space must be a dict such as {_EXAMPLE}, got {type(space).__name__}")
        if not space:
            raise ValueError(f"the space is empty. Give it a parameter, as in {_EXAMPLE}.")
        self.names = list(space)
        self.choices: dict[str, list[Any]] = {}
        """The user's own objects, for each parameter but a `Uniform`. They are not pickled."""
        self.dimensions: dict[str, Uniform | list[Any]] = {}
        self._constants: dict[str, Any] = {}
        for name, value in space.items():
            if (dimension := _parse_dimension(name, value)) is None:
                self.choices[name] = [value]
                self._constants[name] = _convert_to_recorded(name, value)
            elif isinstance(dimension, Uniform):
                self.dimensions[name] = dimension
            else:
                self.choices[name] = dimension
                self.dimensions[name] = _record_choices(name, dimension)
        self._lengths = [len(item) for item in self.dimensions.values() if isinstance(item, list)]
        self.grid_size = None if self.list_intervals() else math.prod(self._lengths)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"choices": {}}

    def list_intervals(self) -> list[str]:
        """Returns the names of the parameters that are a `Uniform`."""
        return [name for name, item in self.dimensions.items() if isinstance(item, Uniform)]

    def get_grid_point(self, index: int) -> Point:
        coordinates = []
        for length in reversed(self._lengths):
            index, coordinate = divmod(index, length)
            coordinates.append(coordinate)
        return tuple(reversed(coordinates))

    def get_params(self, point: Point) -> dict[str, Any]:
        params = self._constants | {
            name: item[int(coordinate)] if isinstance(item, list) else coordinate
            for (name, item), coordinate in zip(self.dimensions.items(), point, strict=True)
        }
        return {name: params[name] for name in self.names}

    def get_choice_indices(self, point: Point) -> dict[str, int]:
        return dict.fromkeys(self._constants, 0) | {
            name: int(coordinate)
            for (name, item), coordinate in zip(self.dimensions.items(), point, strict=True)
            if isinstance(item, list)
        }

    def find_point(self, params: Mapping[str, Any], expected: Point | None) -> Point | None:
        """Returns the point of a run's `params`, which is `expected` if that fits.

        Returns None if they do not fit. Values are compared as text, so that NaN equals itself.
        """
        if not params.keys() >= set(self.names) or any(
            repr(params[name]) != repr(value) for name, value in self._constants.items()
        ):
            return None
        point: list[float] = []
        for axis, (name, item) in enumerate(self.dimensions.items()):
            value = params[name]
            if isinstance(item, list):
                indices = itertools.chain(
                    [int(expected[axis])] if expected else [], range(len(item))
                )
                match = next((i for i in indices if repr(item[i]) == repr(value)), None)
            else:
                is_number = isinstance(value, int if item.integer else int | float)
                match = value if is_number and item.low <= value <= item.high else None
            if match is None:
                return None
            point.append(match)
        return tuple(point)


def _convert_to_recorded(name: str, value: Any) -> Any:
    return redact_value(normalize_params({name: value}))[name]


def _record_choices(name: str, values: list[Any]) -> list[Any]:
    """Numbers the objects whose text is equal, such as lambdas, so that runs tell them apart."""
    recorded_values, counts = [], Counter[str]()
    for value in values:
        if isinstance(recorded := _convert_to_recorded(name, value), str):
            counts[recorded] += 1
            if counts[recorded] > 1 and not isinstance(value, str):
                recorded = f"{recorded} ({counts[recorded]})"
        recorded_values.append(recorded)
    return recorded_values


def _parse_dimension(name: object, value: Any) -> Uniform | list[Any] | None:
    """Returns None for a constant."""
    if not isinstance(name, str):
        raise TypeError(f"the space's keys must be parameters' names, got the key {name!r}")
    if isinstance(value, Uniform):
        return value
    if isinstance(value, set | frozenset):
        raise TypeError(
            f"space[{name!r}] is a set, whose order can differ between kernels. Pass a list."
        )
    if type(value).__module__.startswith(("optuna.distributions", "scipy.stats")):
        raise TypeError(
            f"space[{name!r}] must be a list or an nbdist.Uniform, got {type(value).__name__}"
        )
    if hasattr(value, "tolist") and not isinstance(value, type) and getattr(value, "ndim", 0) > 0:
        value = value.tolist() if value.ndim == 1 else list(value)
    if isinstance(value, str | bytes) or not isinstance(value, Sequence | Iterator | MappingView):
        _reject_nested_interval(name, value)
        return None
    values = list(itertools.islice(value, MAX_GRID_SIZE + 1))  # type: ignore[arg-type]
    if not values:
        raise ValueError(f"space[{name!r}] is empty. Give it at least one value.")
    if len(values) > MAX_GRID_SIZE:
        raise ValueError(
            f"space[{name!r}] has over {MAX_GRID_SIZE:,} values. Use nbdist.Uniform for an "
            "interval, or wrap a constant in a list."
        )
    _reject_nested_interval(name, values)
    return values


def _reject_nested_interval(name: str, value: Any) -> None:
    if isinstance(value, Uniform):
        raise TypeError(f"space[{name!r}] contains {value}. Give that a key of its own.")
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _reject_nested_interval(name, item)
