"""`ShardedSampler`, with stub groups instead of ranks."""

import math
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbdist.torch import ShardedSampler, partitions


@pytest.fixture(autouse=True)
def _hide_world(monkeypatch):
    """An earlier test may have made this process a world of one rank."""
    monkeypatch.setattr(partitions, "is_rank_process", lambda: False)


@given(st.integers(0, 40), st.integers(1, 7), st.booleans(), st.booleans())
def test_shards_cover_the_data(length, size, shuffle, even):
    samplers = [
        ShardedSampler(
            range(length), shuffle=shuffle, even=even, group=SimpleNamespace(rank=rank, size=size)
        )
        for rank in range(size)
    ]
    list(samplers[0])  # one rank has made an extra pass
    shards = list(map(list, samplers))
    assert list(map(len, shards)) == list(map(len, samplers))
    indices = sorted(index for shard in shards for index in shard)
    assert sorted(set(indices)) == list(range(length))
    assert len(indices) == (size * math.ceil(length / size) if even else length)
    assert not even or len(set(map(len, shards))) == 1


def test_pickled_attributes_are_unchanged():
    expected = {"_data", "_shuffle", "_even", "_seed", "_group", "_epoch", "_passes"}
    assert set(vars(ShardedSampler(range(3)))) == expected


def test_each_pass_reorders_shard_and_each_epoch_repartitions():
    sampler = ShardedSampler(range(100), shuffle=True, group=SimpleNamespace(rank=0, size=2))
    first, second = list(sampler), list(sampler)
    assert (first != second, set(first)) == (True, set(second))
    sampler.set_epoch(1)
    assert set(sampler) != set(first)
    sampler.set_epoch(0)
    assert list(sampler) == first
