"""How ranks are partitioned, and which functions `Cluster.map` runs without isolation."""

import math
import random

import pytest

from nbdist.cluster.mapping.statelessness import is_stateless
from nbdist.service.partitions import split_ranks

SCALE, CACHE = 2, {}


def create_counter(count=0):
    def increment_count(_):
        nonlocal count
        count += 1

    return increment_count


def assign_global(x):
    global SCALE
    SCALE = x


def test_partitions_share_a_host_where_they_can():
    host_by_rank = dict(enumerate("aaabbbc"))
    assert split_ranks(host_by_rank, 2) == [(0, 1), (3, 4), (2, 5)]
    assert split_ranks(host_by_rank, 8) == []


@pytest.mark.parametrize(
    "function", [abs, math.sqrt, lambda x: math.sin(x) * SCALE, lambda n: sum(i for i in range(n))]
)
def test_arithmetic_is_stateless(function):
    assert is_stateless(function)


@pytest.mark.parametrize(
    "function",
    [
        random.random,
        lambda _: [random.random() for _ in range(2)],
        lambda x: CACHE.setdefault(0, x),
        lambda x, seen=[]: seen.append(x),
        lambda x: assign_global(x),
        lambda _: rank_variable,  # noqa: F821
        create_counter(),
    ],
)
def test_other_code_is_not_stateless(function):
    assert not is_stateless(function)
