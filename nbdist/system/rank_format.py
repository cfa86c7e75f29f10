"""Formats sets of ranks for messages, and parses them from options."""

import re
from collections.abc import Hashable, Iterable, Mapping
from itertools import groupby


def format_rank_count(count: int) -> str:
    return f"{count} rank" if count == 1 else f"{count} ranks"


def format_rank_statement(ranks: Iterable[int], predicate: str) -> str:
    """Returns `ranks 0-1 were killed` for the singular `predicate` "was killed"."""
    return re.sub(r"^(ranks [-\d, ]+) was ", r"\1 were ", f"{format_ranks(ranks)} {predicate}")


def format_ranks(ranks: Iterable[int]) -> str:
    """Returns `rank 1`, or `ranks 0, 2-3`."""
    sorted_ranks = sorted(ranks)
    noun = "rank" if len(sorted_ranks) == 1 else "ranks"
    return f"{noun} {format_rank_ranges(sorted_ranks, ', ')}"


def format_rank_ranges(sorted_ranks: Iterable[int], separator: str) -> str:
    """Returns `0,2-3` for the ranks 0, 2 and 3 and the `separator` ","."""
    # Within a run of consecutive ranks, the rank minus its index is constant.
    runs = (
        [rank for _, rank in run]
        for _, run in groupby(enumerate(sorted_ranks), key=lambda item: item[1] - item[0])
    )
    return separator.join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def parse_ranks(text: str, world_size: int) -> list[int]:
    """Returns the sorted ranks in a list such as `0, 2-3` or `all`."""
    last_rank = world_size - 1
    normalized = re.sub(r"\s*(-|\u2013|\.\.)\s*", "-", text.strip(" []()").lower())
    ranks: set[int] = set()
    for item in re.sub("[,;]", " ", normalized).replace("all", f"0-{last_rank}").split() or [""]:
        match = re.fullmatch(r"(\d+)(?:-(\d+))?", item)
        if not match or not int(match[1]) <= int(match[2] or match[1]) <= last_rank:
            raise ValueError(f"{text!r} is not a list of ranks from 0 to {last_rank}, like 0,2-3")
        ranks.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return sorted(ranks)


def group_ranks_by_value[T: Hashable](value_by_rank: Mapping[int, T]) -> dict[T, list[int]]:
    """Returns the sorted ranks that have each distinct value, ordered by their lowest rank."""
    groups: dict[T, list[int]] = {}
    for rank in sorted(value_by_rank):
        groups.setdefault(value_by_rank[rank], []).append(rank)
    return groups


def format_rank_table(text_by_rank: Mapping[int, str]) -> str:
    """Returns an indented line for each distinct text, labelled with the ranks that have it."""
    rows = {format_ranks(ranks): text for text, ranks in group_ranks_by_value(text_by_rank).items()}
    width = max(map(len, rows))
    return "\n".join(f"  {label:<{width}}   {text}" for label, text in rows.items())
