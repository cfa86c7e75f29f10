"""Represents normalized parameters in JSON without loss.

A value that JSON lacks becomes an object with one key, its tag: `{"__tuple__": [1, 2]}`.
"""

from collections.abc import Callable
from typing import Any

_MAX_INTEGER_BITS = 2048  # Python limits the conversion of long integers to decimal text
_DECODERS: dict[str, Callable[[Any], Any]] = {
    "__tuple__": tuple,
    "__set__": set,
    "__frozenset__": frozenset,
    "__dict__": dict,
    "__bytes__": bytes.fromhex,
    "__complex__": lambda parts: complex(*parts),
    "__int__": lambda digits: int(digits, 16),
}


def encode_params(value: Any) -> Any:
    """Returns what `json.dumps` accepts, and `decode_params` converts back to `value`."""
    match value:
        case str():
            return value
        case dict() if all(type(key) is str for key in value) and not _is_tagged(value):
            return {key: encode_params(item) for key, item in value.items()}
        case dict():
            return {"__dict__": [encode_params(list(pair)) for pair in value.items()]}
        case list():
            return list(map(encode_params, value))
        case tuple() | set() | frozenset():
            return {f"__{type(value).__name__}__": list(map(encode_params, value))}
        case bytes():
            return {"__bytes__": value.hex()}
        case complex():
            return {"__complex__": [value.real, value.imag]}
        case int() if value.bit_length() > _MAX_INTEGER_BITS:
            return {"__int__": hex(value)}
    return value


def decode_params(value: Any) -> Any:
    """The inverse of `encode_params`, for a result of `json.loads`."""
    if isinstance(value, list):
        return list(map(decode_params, value))
    if not isinstance(value, dict):
        return value
    if _is_tagged(value):
        [(tag, content)] = value.items()
        return _DECODERS[tag](decode_params(content))
    return {key: decode_params(item) for key, item in value.items()}


def _is_tagged(value: dict[str, Any]) -> bool:
    return len(value) == 1 and next(iter(value)) in _DECODERS
