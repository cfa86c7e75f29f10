"""The filters of conftest.py, which turn the deprecations that nbdist causes into failures."""

import warnings

import pytest
from support import get_failures


def warn_from_module(category, module):
    warnings.warn_explicit("deprecated", category, "file.py", 1, module)


@pytest.mark.parametrize("category", [DeprecationWarning, FutureWarning])
def test_deprecation_in_nbdist_fails_in_the_test_process_and_on_ranks(two_rank_cluster, category):
    with pytest.raises(category):
        warn_from_module(category, "nbdist.collectives")
    failures = get_failures(
        two_rank_cluster, lambda: warn_from_module(category, "nbdist.collectives")
    )
    assert [failure.name for failure in failures.values()] == [category.__name__] * 2
