"""The dashboard's table has a column for each parameter."""

import pytest

from nbdist.display.charts.comparison_table import build_comparison_table
from nbdist.tracking.run import Run


@pytest.mark.parametrize(
    ("params", "expected_titles"),
    [
        ({1: 10, "1": 20, "lr": 30}, ["[1]", "['1']", "lr"]),
        ({"a.b": 10, "a": {"b": 20, "c": 30}}, ["['a.b']", "['a']['b']", "a.c"]),
    ],
)
def test_keys_with_equal_text_have_separate_columns(params, expected_titles):
    header, [row], _ = build_comparison_table({"run": Run(params=params)}, [], [], {})
    assert (header[3:], row[3:]) == (expected_titles, ["10", "20", "30"])
