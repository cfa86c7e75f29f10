"""DDP on the backend, whose allreduces between hosts run during the backward pass."""

import pytest
import torch
from support import get_failures, start_cluster_on_hosts

SETUP = """
import pathlib, time, torch
nbdist.torch.init()
layers = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))
model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=1e-5)

def compute_loss():
    model.zero_grad()
    return model(torch.full((4,), float(nbdist.rank()))).sum()

for _ in range(2):  # DDP forms its buckets in the second pass
    compute_loss().backward()
"""
LATE_PEER = """
loss = compute_loss()
if nbdist.rank() == 0:
    layers[0].weight.register_hook(lambda _: marker.touch())
while nbdist.rank() == 1 and not marker.exists():
    time.sleep(0.01)
loss.backward()
"""


@pytest.mark.slow
def test_backward_continues_during_allreduce_and_raises_its_error(tmp_path):
    with start_cluster_on_hosts(2, "cliques") as cluster:
        cluster.execute(f"{SETUP}marker = pathlib.Path({str(tmp_path / 'marker')!r})")
        failures = get_failures(
            cluster, "loss = compute_loss()\nassert nbdist.rank() == 0\nloss.backward()"
        )
        assert [failure.name for failure in failures.values()] == ["PeerError", "AssertionError"]

        cluster.options(timeout=60).execute(f"{LATE_PEER}gradient = layers[0].weight.grad")
        reference = cluster.pull("layers", rank=0)
        reference.zero_grad()
        (reference(torch.tensor([[0.0] * 4, [1.0] * 4])).sum() / 2).backward()
        torch.testing.assert_close(cluster.pull("gradient"), [reference[0].weight.grad] * 2)
