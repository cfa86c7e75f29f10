"""`max_restarts` with torch: the weights are those of an unbroken run."""

import pytest

SETUP_CELL = """
import os, signal, torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard

if not dist.is_initialized():
    dist.init_process_group("gloo")
torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
models = [torch.nn.Linear(4, 4) for _ in range(3)]
models[0] = torch.nn.parallel.DistributedDataParallel(models[0])
fully_shard(models[1])
optimizers = [torch.optim.Adam(model.parameters()) for model in models]
optimizers[2] = nbdist.torch.DistributedOptimizer(optimizers[2])
nbdist.seed(1)
sampler = nbdist.torch.ShardedSampler(range(20), shuffle=True)
list(sampler)

def train_models():
    for model, optimizer in zip(models, optimizers):
        optimizer.zero_grad()
        model(torch.randn(2, 4)).square().sum().backward()
        optimizer.step()

train_models()
"""
TRAINING_CELL = """
for step in range(4):
    train_models()
    if step == 2 and nbdist.rank() == 0 and not os.path.exists("killed"):
        open("killed", "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
nbdist.seed(2)
order = list(sampler)
outputs = [model(torch.ones(4)).tolist() for model in models], dist.get_backend(), order
"""


@pytest.mark.slow
def test_replicated_and_sharded_models_restart(private_cluster, capsys):
    outputs = []
    for is_killed in True, False:
        private_cluster.execute(SETUP_CELL)
        private_cluster.options(max_restarts=1).execute(TRAINING_CELL)
        assert ("Restart 1 of 1: rank 0 was killed" in capsys.readouterr().err) == is_killed
        outputs.append(private_cluster.pull("outputs"))
    assert outputs[0] == outputs[1]
