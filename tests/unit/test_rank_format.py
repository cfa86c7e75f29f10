"""Formatting and parsing of rank lists."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbdist.system.rank_format import format_ranks, parse_ranks


def test_consecutive_ranks_are_formatted_as_ranges():
    assert format_ranks([3, 0, 2]) == "ranks 0, 2-3"
    assert format_ranks([1]) == "rank 1"


@given(st.sets(st.integers(0, 20), min_size=1))
def test_format_and_parse_round_trip(ranks):
    assert parse_ranks(format_ranks(ranks).split(" ", 1)[1], 21) == sorted(ranks)


@pytest.mark.parametrize("text", ["0,2-3", " 0, 2 - 3 ", "0 2 3", "3,2,0,0,"])
def test_alternative_list_syntax_is_parsed(text):
    assert parse_ranks(text, 4) == [0, 2, 3]


@pytest.mark.parametrize("text", ["", "4", "-1", "3-1", "one", "0-99999999999", "1.5"])
def test_invalid_rank_list_is_rejected(text):
    with pytest.raises(ValueError, match="not a list of ranks from 0 to 3"):
        parse_ranks(text, 4)
