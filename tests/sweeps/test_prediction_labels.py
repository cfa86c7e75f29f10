"""The index of the DataFrame that `gather_predictions` returns, by which pandas aligns rows."""

import pandas as pd
import pytest

import nbdist


@pytest.mark.slow
def test_gathered_frame_aligns_with_the_data(two_rank_cluster):
    def gather_frames():
        sampler = nbdist.torch.ShardedSampler(range(7), shuffle=True)
        indices = list(sampler)
        labelled = pd.DataFrame({"x": indices}, index=[f"row {i}" for i in indices])
        return [sampler.gather_predictions(f) for f in (pd.DataFrame({"x": indices}), labelled)]

    for unlabelled, labelled in two_rank_cluster.run(gather_frames):
        assert unlabelled["x"].to_dict() == {i: i for i in range(7)}
        assert labelled["x"].to_dict() == {f"row {i}": i for i in range(7)}
