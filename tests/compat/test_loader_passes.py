"""Fails when a library changes how a loader's pass ends, or how a metric is combined."""

import pytest
from torch.utils.data import DataLoader

from nbdist.compat.torch_loader_passes import call_after_enclosing_pass


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"num_workers": 1, "persistent_workers": True}, marks=pytest.mark.slow),
    ],
)
def test_callback_follows_last_batch(options):
    events = []

    class Sampler:
        def __iter__(self):
            assert call_after_enclosing_pass(lambda: events.append("end"))
            yield 0

    loader = DataLoader(range(1), 2, sampler=Sampler(), **options)
    next(iter(loader))
    for _ in loader:
        events.append("batch")
    assert events == ["batch", "end"]
    assert not call_after_enclosing_pass(events.clear)


@pytest.mark.slow
def test_torchmetrics_combines_states_in_sync_dist(monkeypatch):
    import torchmetrics

    calls = []
    monkeypatch.setattr(torchmetrics.Metric, "_sync_dist", lambda *_, **__: calls.append("sync"))
    torchmetrics.SumMetric().sync(distributed_available=lambda: True)
    assert calls == ["sync"]
