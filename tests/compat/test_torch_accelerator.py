"""What nbdist.compat.torch_accelerator assumes about torch."""

import torch

from nbdist.compat.torch_accelerator import call_on_accelerator_init


def test_callback_is_queued_until_cuda_initializes(monkeypatch):
    monkeypatch.setattr(torch.cuda, "_queued_calls", [])
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    calls = []
    call_on_accelerator_init(lambda: calls.append("called"))
    assert calls == []
    [(queued_callback, _)] = torch.cuda._queued_calls
    queued_callback()
    assert calls == ["called"]
