"""The decision of `OverlapTuner`, from given pass durations."""

import pytest

from nbdist.torch.optim.overlap import OverlapTuner


@pytest.mark.parametrize(("overlapped_seconds", "expected"), [(0.5, True), (0.99, False)])
def test_overlap_is_selected_only_if_faster(overlapped_seconds, expected):
    tuner = OverlapTuner(is_possible=True)
    while tuner.decision is None:
        tuner.record_duration(overlapped_seconds if tuner.should_overlap() else 1)
    assert tuner.should_overlap() is expected
