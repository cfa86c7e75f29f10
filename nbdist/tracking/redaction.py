"""Keeps secrets out of what nbdist stores, prints or uploads."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

from nbdist.compat.os_environment import cache_by_environment

from .secret_names import is_plain_word, is_secret_value
from .secret_names import is_secret_name as is_secret_name
from .secret_patterns import (
    Span,
    find_assigned_secrets,
    find_formatted_secrets,
    find_secret_arguments,
)

HIDDEN = "<hidden>"
_MIN_KEY_LENGTH = 8  # anything shorter would also match unrelated text
_MAX_LEARNED_KEYS = 100  # each one adds to the time of every later search


class SecretSource(Protocol):
    """A library that handles API keys."""

    secret_call_pattern: str
    """A regular expression for the functions whose first argument is a key."""

    def list_api_keys(self) -> Iterable[str | None]:
        """Those that the library uses in this process. It must not import the library."""


secret_sources: list[SecretSource] = []
known_api_keys: set[str] = set()
"""The secrets that this process or its ranks have been seen to use."""


def collect_api_keys() -> set[str]:
    """Adds the libraries' and the environment's secrets to `known_api_keys`, and copies that."""
    keys = [key for source in secret_sources for key in source.list_api_keys() if key]
    keys += _find_secret_variables()
    known_api_keys.update(key for key in map(str.strip, keys) if len(key) >= _MIN_KEY_LENGTH)
    return set(known_api_keys)


@cache_by_environment
def _find_secret_variables(variables: Mapping[str, str]) -> list[str]:
    return [value for name, value in variables.items() if is_secret_value(name, value)]


def redact(text: str) -> str:
    """Replaces the secrets in a cell, a script or a message by `HIDDEN`."""
    calls = [source.secret_call_pattern for source in secret_sources]
    spans = [*_find_secrets(text, collect_api_keys(), True), *find_secret_arguments(text, calls)]
    return _hide_spans(text, spans)


def redact_value[T](value: T) -> T:
    """Copies data, such as parameters, a name or `sys.argv`, with `HIDDEN` for its secrets.

    `value` is any nesting of built-in containers. A secret that is recognised by its dict key or
    by the option before it is from then on also hidden wherever else it appears.
    """
    named = _hide_named_values(value, "")
    redacted: T = _redact_strings(named, collect_api_keys())
    return redacted


def _hide_named_values(value: Any, name: str) -> Any:
    """A container passes a secret `name` on to its items."""
    if isinstance(value, dict):
        is_secret = is_secret_name(name)
        return {
            key: _hide_named_values(item, name if is_secret else str(key))
            for key, item in value.items()
        }
    if isinstance(value, list | tuple | set | frozenset):
        names = [name]
        for item in value:
            if isinstance(item, str) and item.startswith("--") and not is_secret_name(name):
                names[-1:] = "", item * ("=" not in item)  # an option names the next item
            else:
                names.append(name)
        return type(value)(map(_hide_named_values, value, names))
    if isinstance(value, bytes) and is_secret_value(name, value.decode("latin-1")):
        return HIDDEN
    if isinstance(value, str) and is_secret_value(name, value):
        is_distinctive = len(value) >= _MIN_KEY_LENGTH and not is_plain_word(value)
        if is_distinctive and len(known_api_keys) < _MAX_LEARNED_KEYS:
            known_api_keys.add(value)
        return HIDDEN
    return HIDDEN if type(value) is int and is_secret_name(name) else value


def _redact_strings(value: Any, keys: set[str]) -> Any:
    if isinstance(value, dict):
        return {_redact_strings(k, keys): _redact_strings(item, keys) for k, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return type(value)(_redact_strings(item, keys) for item in value)
    if isinstance(value, bytes):
        return _redact_strings(value.decode("latin-1"), keys).encode("latin-1")
    if isinstance(value, str) and len(value) >= _MIN_KEY_LENGTH:
        return _hide_spans(value, _find_secrets(value, keys, False))
    return value


def _find_secrets(text: str, keys: set[str], is_source: bool) -> Iterator[Span]:
    for key in filter(text.__contains__, keys):
        boundary = r"\b" * is_plain_word(key)  # the password "postgres" is not in "postgresql"
        yield from (m.span() for m in re.finditer(boundary + re.escape(key) + boundary, text))
    yield from find_formatted_secrets(text)
    yield from find_assigned_secrets(text, is_source)


def _hide_spans(text: str, spans: Iterable[Span]) -> str:
    """Overlapping spans become one `HIDDEN`."""
    parts: list[str] = []
    offset = 0
    for start, end in sorted(spans):
        if start >= offset:
            parts += text[offset:start], HIDDEN
        offset = max(offset, end)
    return "".join([*parts, text[offset:]])
