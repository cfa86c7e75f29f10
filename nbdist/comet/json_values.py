"""Converts parameters to the types that Comet's SDK can sort and encode."""

from typing import Any


def convert_to_json_value(value: Any) -> Any:
    """Keys become distinct strings, other containers lists, and bytes and complex numbers text."""
    if isinstance(value, dict):
        return {_format_key(key, value): convert_to_json_value(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    if isinstance(value, list | tuple):
        return list(map(convert_to_json_value, value))
    return repr(value) if isinstance(value, bytes | complex) else value


def _format_key(key: object, mapping: dict[Any, Any]) -> str:
    is_ambiguous = not isinstance(key, str) and str(key) in mapping
    return f"{key} ({type(key).__name__})" if is_ambiguous else str(key)
