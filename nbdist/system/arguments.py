"""Validates users' arguments."""

import operator
from typing import Any


def parse_integer(name: str, value: Any, minimum: int) -> int:
    """Returns the argument `name` as an `int`, or raises a `ValueError`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < minimum:
        raise ValueError(f"{name} must be an integer >= {minimum}, got {value!r}")
    return operator.index(value)
