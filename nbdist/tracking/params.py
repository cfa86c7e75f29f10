"""Converts a run's parameters to built-in types, which any process can unpickle and store."""

import argparse
import dataclasses
import inspect
import marshal
import operator
import re
from collections.abc import Collection, Iterable, Mapping, MutableSequence, Set
from contextlib import suppress
from enum import Enum
from itertools import chain
from types import SimpleNamespace
from typing import Any

type Params = dict[Any, Any]

MAX_DEPTH = 100
_SCALAR_TYPES = frozenset([type(None), bool, int, float, complex, str, bytes])
_CONTAINER_TYPES = frozenset([list, tuple, dict, set, frozenset])
_IMMUTABLE_BASES: tuple[type[Any], ...] = (int, float, complex, bytes, tuple, frozenset)
_ADDRESS_PATTERN = re.compile(r" at 0x[0-9a-f]+(?=>)")


def normalize_params(params: Any) -> Params:
    """Takes a mapping, or an object such as a dataclass or argparse's namespace.

    Raises:
        ValueError: A value contains itself, or is nested deeper than `MAX_DEPTH`.
    """
    reader = ParamReader()
    result = reader.read_params(params)
    if reader.errors:
        raise next(iter(reader.errors.values()))
    return result


def normalize_text(text: object) -> str:
    """An exact `str`, since a subclass, such as an enum, may exist only on the ranks."""
    return str.__str__(text) if isinstance(text, str) else str(text)


def compute_fingerprint(value: Any) -> bytes:
    """Of a normalized value. Unlike `==`, it tells 1 from True, and makes NaN equal itself."""
    return marshal.dumps(value, 2)  # later versions also encode which objects are shared


class ParamReader:
    """Normalizes parameters once, and then detects changes of the originals without doing so."""

    def __init__(self) -> None:
        self.errors: dict[Any, ValueError] = {}
        """By key, for the parameters that were refused."""
        self._ancestor_ids: set[int] = set()
        self._containers: list[Collection[Any]] = []
        self._lengths: list[int] = []
        self._items: list[Any] = []
        """What `_containers` held, concatenated."""
        self._fingerprints: list[tuple[Any, bytes]] = []
        """For mutable objects that are not built-in containers, such as arrays."""

    def read_params(self, params: Any) -> Params:
        """Returns the normalized parameters, without those in `errors`."""
        mapping = _convert_to_mapping(params)
        result = {}
        for key, value in self._read_pairs(mapping):
            try:
                result[key] = self._read_value(value)
            except Exception as error:  # also that of a user's `__str__`
                self.errors[key] = ValueError(f"params[{key!r}] cannot be recorded: {error}")
                self._ancestor_ids.clear()
        if mapping is not params and not self.errors:
            self._fingerprints.append((params, b""))  # a copy was read, so it is always stale
        return result

    def has_changed(self) -> bool:
        """Compares built-in containers' items by identity, which runs no Python code for each."""
        return (
            list(map(len, self._containers)) != self._lengths
            or not all(map(operator.is_, chain.from_iterable(self._containers), self._items))
            or any(
                not fingerprint
                or compute_fingerprint(ParamReader()._read_value(value)) != fingerprint
                for value, fingerprint in self._fingerprints
            )
        )

    def _watch_container(self, container: Collection[Any], items: Collection[Any]) -> None:
        self._containers.append(container)
        self._lengths.append(len(items))
        self._items += items

    def _read_value(self, value: Any) -> Any:
        if type(value) in _SCALAR_TYPES:
            return value
        if id(value) in self._ancestor_ids:
            raise ValueError("it contains itself. Remove the circular reference.")
        if len(self._ancestor_ids) >= MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep. Flatten it.")
        self._ancestor_ids.add(id(value))
        if type(value) in _CONTAINER_TYPES:
            result = self._read_container(value)
        else:
            converted = _convert_to_builtin(value)
            is_container = type(converted) in _CONTAINER_TYPES
            result = self._read_container(converted) if is_container else converted
            if is_container or hasattr(value, "tolist"):
                self._fingerprints.append((value, compute_fingerprint(result)))
        self._ancestor_ids.remove(id(value))
        return result

    def _read_container(self, container: Any) -> Any:
        if type(container) is dict:
            return {key: self._read_value(value) for key, value in self._read_pairs(container)}
        items = list(container)  # atomic, while another thread may be changing it
        self._watch_container(container, items)
        if _SCALAR_TYPES.issuperset(map(type, items)):
            return type(container)(items)
        is_set = isinstance(container, Set)
        return type(container)(self._read_keys(items) if is_set else map(self._read_value, items))

    def _read_pairs(self, mapping: dict[Any, Any]) -> Iterable[tuple[Any, Any]]:
        copy = mapping.copy()
        self._watch_container(mapping, copy)
        self._watch_container(mapping.values(), copy.values())
        return zip(self._read_keys(copy), copy.values(), strict=True)

    def _read_keys(self, keys: Collection[Any]) -> Collection[Any]:
        """Keeps `keys` hashable and distinct: the second with equal text gets " (2)"."""
        if _SCALAR_TYPES.issuperset(map(type, keys)):
            return keys
        used_keys, result = {key for key in keys if type(key) in _SCALAR_TYPES}, []
        for key in keys:
            if type(key) not in _SCALAR_TYPES:
                key = base_key = self._read_value(key)
                try:
                    hash(key)
                except TypeError:
                    key = base_key = str(key)
                count = 1
                while key in used_keys:
                    key = f"{base_key} ({(count := count + 1)})"
                used_keys.add(key)
            result.append(key)
        return result


def _convert_to_mapping(params: Any) -> dict[Any, Any]:
    if type(params) is dict:
        return params
    if hasattr(params, "_asdict"):
        return dict(params._asdict())
    if _is_dataclass_instance(params):
        return _read_fields(params)
    if hasattr(params, "keys") or not hasattr(params, "__dict__"):
        return {} if params is None else dict(params)
    # A configuration class keeps its defaults in class attributes.
    classes = params.__mro__ if isinstance(params, type) else type(params).__mro__
    defaults = {
        name: value
        for base in reversed(classes)
        for name, value in vars(base).items()
        if not (name.startswith("_") or inspect.isroutine(value) or inspect.isdatadescriptor(value))
    }
    return defaults if isinstance(params, type) else defaults | vars(params)


def _is_dataclass_instance(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _read_fields(value: Any) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    return {name: getattr(value, name) for name in names} | getattr(value, "__dict__", {})


def _convert_to_builtin(value: Any) -> Any:
    """Converts the outermost object: to an equal built-in one if there is one, or else to text."""
    if isinstance(value, str):
        return normalize_text(value)
    for builtin_type in _IMMUTABLE_BASES:
        if isinstance(value, builtin_type):
            return builtin_type(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, bytearray):
        return bytes(value)
    if isinstance(value, MutableSequence | Set):
        return set(value) if isinstance(value, set) else list(value)
    if _is_dataclass_instance(value) and not isinstance(value, Enum):
        return _read_fields(value)
    if isinstance(value, argparse.Namespace | SimpleNamespace):
        return dict(vars(value))
    if hasattr(value, "tolist") and not isinstance(value, type):
        if getattr(getattr(value, "dtype", None), "kind", "") in ("m", "M"):
            value = value.astype(str)  # or NumPy's times become integers without a unit
        with suppress(RuntimeError, TypeError):  # a sparse or meta tensor is recorded as text
            if type(converted := value.tolist()) in _SCALAR_TYPES | _CONTAINER_TYPES:
                return converted
    return _ADDRESS_PATTERN.sub("", normalize_text(str(value)))  # an address differs by rank
