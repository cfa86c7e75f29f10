"""Keeps secrets out of what Comet's SDK sends, by the rules that apply to the store."""

from typing import Any

from nbdist.compat.comet_redaction import Redactor
from nbdist.tracking.redaction import is_secret_name, redact, redact_value

from .json_values import convert_to_json_value


def create_redactor() -> Redactor:
    return Redactor(redact, _redact_named_value)


def _redact_named_value(name: str, value: Any) -> Any:
    if isinstance(value, int | float) and not is_secret_name(name):  # such as every call's step
        return value
    [redacted_value] = redact_value({name: convert_to_json_value(value)}).values()
    return redacted_value
