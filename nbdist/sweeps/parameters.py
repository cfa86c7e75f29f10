"""Checks a space's names against the function that gets them."""

import inspect
from collections.abc import Callable, Collection
from typing import Any

from nbdist.system.suggestions import format_suggestion


def check_function_parameters(function: Callable[..., Any], names: Collection[str]) -> None:
    """Raises a `TypeError` unless `function` can be called with the keywords `names` alone."""
    label = f"{getattr(function, '__name__', 'the function')}()"
    parameters = inspect.signature(function).parameters.values()
    keywords = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    unknown_names = [name for name in names if name not in keywords]
    if unknown_names and not any(p.kind is p.VAR_KEYWORD for p in parameters):
        suggestion = format_suggestion(unknown_names[0], set(keywords).difference(names))
        raise TypeError(
            f"the space has the parameter {unknown_names[0]!r}, which {label} does not take. It "
            f"takes these keyword arguments: {', '.join(keywords) or 'none'}.{suggestion}"
        )
    for parameter in parameters:
        name = parameter.name
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        is_supplied = name in names and name in keywords
        if parameter.default is parameter.empty and not (is_variadic or is_supplied):
            raise TypeError(
                f"{label} requires the parameter {name!r}, but the space has only "
                f"{', '.join(names)}. Add it to the space, or give it a default."
            )
