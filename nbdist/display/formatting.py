"""Formats numbers, durations and user-supplied names for plots, tables and text output."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

_MIN_DIGITS = 4
_MAX_DIGITS = 15  # further digits of a float64 are rounding error
_TOKEN_PATTERN = re.compile(r"(?:[^\W_]|=|[.-](?=\d)){1,12}[\W_]?|.")
"""A word or `key=value` with its separator. Long ones are split, so that a token always fits."""


def format_numbers(values: Collection[float]) -> list[str]:
    """Uses the fewest significant digits, at least 4, at which different `values` differ."""
    distinct_count = len({_format_number(value, _MAX_DIGITS) for value in values})
    for digit_count in range(_MIN_DIGITS, _MAX_DIGITS + 1):
        texts = [_format_number(value, digit_count) for value in values]
        if len(set(texts)) >= distinct_count:
            break
    return texts


def format_numbers_by_key[Key](values: Mapping[Key, float]) -> dict[Key, str]:
    """Applies `format_numbers` to the values of a mapping."""
    return dict(zip(values, format_numbers(values.values()), strict=True))


def format_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.{2 if seconds < 1 else 1}f} s"
    if seconds < 7200:
        return "{} min {} s".format(*divmod(round(seconds), 60))
    return "{} h {} min".format(*divmod(round(seconds / 60), 60))


def format_megabytes(byte_count: int) -> str:
    return f"{byte_count / 1e6:,.0f} MB"


def abbreviate_text(text: str, max_length: int) -> str:
    """Escapes unprintable characters, including newlines, and elides the middle to `max_length`."""
    text = _escape_text(text)
    if len(text) <= max_length:
        return text
    return f"{text[: max_length // 2]}…{text[1 - max_length // 2 :]}"


def abbreviate_names(names: Sequence[str], max_length: int) -> list[str]:
    """Like `abbreviate_text` for names that are shown together: it elides what they share.

    Different names get different results, with a numeric suffix as the last resort.
    """
    if all(len(name) <= max_length and name.isprintable() for name in names):
        return list(names)
    unique_names = sorted(set(names))
    token_lists = [_TOKEN_PATTERN.findall(_escape_text(name)) for name in unique_names]
    name_count_by_token = Counter(token for tokens in token_lists for token in set(tokens))
    result_by_name, result_counts = {}, Counter[str]()
    for index, (name, tokens) in enumerate(zip(unique_names, token_lists, strict=True)):
        result = "".join(tokens)
        if len(result) > max_length:
            # In sorted order, the names with the longest common prefix are adjacent.
            neighbours = token_lists[max(0, index - 1) : index + 2]
            order = _prioritize_tokens(tokens, neighbours, name_count_by_token)
            result = _join_tokens(tokens, order, max_length)
        result_counts[result] += 1
        suffix = f" ({result_counts[result]})" if result_counts[result] > 1 else ""
        result_by_name[name] = result + suffix
    return [result_by_name[name] for name in names]


def _prioritize_tokens(
    tokens: list[str], neighbours: list[list[str]], name_count_by_token: Counter[str]
) -> list[int]:
    """Orders the indices: the first differences from `neighbours`, rare tokens, then the ends."""
    first_differences = {
        next(
            (index for index, token in enumerate(tokens) if other[index : index + 1] != [token]),
            None,
        )
        for other in neighbours
    }
    return sorted(
        range(len(tokens)),
        key=lambda index: (
            index not in first_differences,
            name_count_by_token[tokens[index]],
            min(index, len(tokens) - 1 - index),
        ),
    )


def _join_tokens(tokens: list[str], order: list[int], max_length: int) -> str:
    """Keeps tokens in `order` while they fit. Each sequence of the others becomes an ellipsis."""
    is_elided, length = [True] * len(tokens) + [False], 1  # the last item is beyond both ends
    for index in order:
        length += len(tokens[index]) + is_elided[index - 1] + is_elided[index + 1] - 1
        if length > max_length:
            break
        is_elided[index] = False
    return "".join(
        "…" * (not is_elided[index - 1]) if is_elided[index] else token
        for index, token in enumerate(tokens)
    )


def _escape_text(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _format_number(value: float, digit_count: int) -> str:
    if 1e4 <= abs(value) < 1e7:
        digit_count = max(digit_count, len(f"{abs(value):.0f}"))
    return f"{value:z{',' if abs(value) >= 1e4 else ''}.{digit_count}g}"
