"""Suggests the name that a misspelt one was meant to be."""

from collections.abc import Iterable
lazy from difflib import get_close_matches


def format_suggestion(name: str, candidates: Iterable[str]) -> str:
    """Returns a sentence to append to an error message, or "" if no candidate is similar."""
    by_lowercase = {candidate.lower(): candidate for candidate in candidates}
    matches = get_close_matches(name.strip().lower(), by_lowercase, n=1)
    return f" Did you mean {by_lowercase[matches[0]]!r}?" if matches else ""
