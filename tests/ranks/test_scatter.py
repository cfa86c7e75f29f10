"""`scatter`, `gather` and `gather_predictions`, against NumPy's split and one process's order."""

import threading

import numpy as np
import pandas as pd
import pytest
import torch
from support import assert_healthy

import nbdist


@pytest.mark.parametrize("row_count", [0, 2, 7, 300_001])
def test_scatter_matches_array_split_and_gather_inverts_it(three_rank_cluster, row_count):
    array = np.random.default_rng(row_count).random((row_count, 2))
    frame = pd.DataFrame(array, columns=["a", "b"], index=np.arange(row_count)[::-1])
    items = array[:1000, 0].tolist()
    three_rank_cluster.scatter(array=array, tensor=torch.tensor(array), frame=frame, items=items)
    parts = three_rank_cluster.pull_many(["array", "tensor", "frame"])
    for rank, expected in enumerate(np.array_split(array, 3)):
        for name in parts:
            np.testing.assert_array_equal(parts[name][rank], expected, strict=False)
        assert parts["tensor"][rank].untyped_storage().nbytes() == expected.nbytes
    np.testing.assert_array_equal(three_rank_cluster.gather("array"), array, strict=True)
    assert torch.equal(three_rank_cluster.gather("tensor"), torch.tensor(array))
    pd.testing.assert_frame_equal(three_rank_cluster.gather("frame"), frame)
    assert three_rank_cluster.gather("items") == items
    three_rank_cluster.execute("del array, tensor, frame, items")  # the cluster is shared


def test_scatter_divides_among_the_selected_ranks(three_rank_cluster):
    three_rank_cluster.push(x=None)
    view = three_rank_cluster.options(ranks=[0, 2])
    view.scatter(x=np.ma.array([1, 2, 3], mask=[0, 0, 1]))
    assert three_rank_cluster.pull("x", rank=1) is None
    assert view.gather("x").tolist() == [1, 2, None]


def test_scattered_variable_is_not_taken_for_a_replicated_one(two_rank_cluster):
    def is_replicated():
        from nbdist.serialization.receiver import pushed_checksums

        return "x" in pushed_checksums

    two_rank_cluster.push(x=[1, 2])
    assert two_rank_cluster.run(is_replicated) == [True, True]
    two_rank_cluster.scatter(x=[1, 2])
    assert two_rank_cluster.run(is_replicated) == [False, False]


def test_failed_scatter_assigns_nothing(two_rank_cluster):
    two_rank_cluster.push(x="old")
    with pytest.raises((TypeError, nbdist.NbdistError), match="lock"):
        two_rank_cluster.scatter(x=[1, threading.Lock()])  # after rank 0's part has arrived
    for value, message in ("text", "x must be an array.*got str"), (np.array(1), "ndim >= 1"):
        with pytest.raises(TypeError, match=message):
            two_rank_cluster.scatter(x=value)
    two_rank_cluster.options(ranks=[1]).push(y=1)
    assert two_rank_cluster.pull("x") == ["old", "old"]


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("nbdist.rank()", "x on rank 0 must be an array"),
        ("np.ones((1, 2 + nbdist.rank()))", r"\(2,\) on rank 0, but .*\(3,\) on rank 1"),
        ("[1] if nbdist.rank() else np.ones(1)", "but a list on rank 1"),
    ],
)
def test_gather_refuses_parts_that_differ(two_rank_cluster, expression, message):
    two_rank_cluster.execute(f"import numpy as np\nx = {expression}")
    with pytest.raises(TypeError, match=message):
        two_rank_cluster.gather("x")


@pytest.mark.parametrize("ranks", [[0, 1, 2], [0, 2], [1]])
def test_predictions_follow_the_data_without_padding(three_rank_cluster, ranks):
    def predict_samples(data, **options):
        sampler = nbdist.torch.ShardedSampler(data, **options)
        loader = torch.utils.data.DataLoader(data, batch_size=2, sampler=sampler)
        weight = torch.tensor(3.0, requires_grad=True)
        for _ in range(2):  # a second pass has another order
            outputs = [x * weight for x in loader]
        return sampler.gather_predictions(torch.cat(outputs) if outputs else [])

    view = three_rank_cluster.options(ranks=ranks)
    for length in 1, 11:
        data = torch.rand(length, 2, generator=torch.Generator().manual_seed(length))
        for options in {}, {"even": True}, {"shuffle": True}, {"shuffle": True, "even": False}:
            for predictions in view.run(predict_samples, data, **options):
                assert torch.equal(predictions, data * 3)


def test_incomplete_predictions_raise_on_all_ranks(two_rank_cluster):
    def collect_errors():
        sampler, messages = nbdist.torch.ShardedSampler(range(6)), []
        for get_predictions in list, lambda: list(sampler)[nbdist.rank() :]:
            try:
                sampler.gather_predictions(get_predictions())
            except ValueError as error:
                messages.append(str(error))
        return messages

    for before_pass, too_short in two_rank_cluster.run(collect_errors):
        assert "needs a complete pass" in before_pass
        assert "rank 1 has 2 predictions for the 3 samples" in too_short
    assert_healthy(two_rank_cluster)
