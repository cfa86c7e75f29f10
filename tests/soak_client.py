"""The client that tests/soak_kills.py kills. It runs one training job, or attaches and waits."""

import sys

import nbdist

SETUP_CELL = """
import os, pathlib, time, torch
from nbdist.torch import DistributedOptimizer, ShardedSampler, load_checkpoint, save_checkpoint

torch.manual_seed(0)
data = torch.utils.data.TensorDataset(torch.randn(160, 4), torch.randn(160, 1))
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
optimizer = DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.05, momentum=0.9))
sampler = ShardedSampler(data, shuffle=True)
loader = torch.utils.data.DataLoader(data, batch_size=4, sampler=sampler)
nbdist.seed(1)
"""
TRAINING_CELL = """
state = dict(model=model, optimizer=optimizer)
values = load_checkpoint(source_id, **state) or {"epoch": 0, "step": 0}
step = values["step"]
for epoch in range(values["epoch"], 4):
    sampler.set_epoch(epoch)
    for inputs, targets in loader:
        optimizer.zero_grad()
        (loss := torch.nn.functional.mse_loss(model(inputs), targets)).backward()
        optimizer.step()
        nbdist.log(loss=loss)
        step += 1
        if step % 7 == 0:
            save_checkpoint(**state, epoch=epoch, step=step)
        pathlib.Path(f"{run_name}.step-{step}").touch()
        time.sleep(0.01)
weights = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
pathlib.Path(f"{run_name}.weights-{nbdist.rank()}").write_text(repr(weights))
"""


def run_job(cluster, run_name, source_id=None):
    if any(status.state != "idle" for status in cluster.status()):  # killed after the last job
        cluster.restart()
    cluster.execute(SETUP_CELL)
    cluster.push(run_name=run_name, source_id=source_id)
    cluster.options(name=run_name, max_restarts=3, plot=False).execute(TRAINING_CELL)


if __name__ == "__main__":
    with nbdist.Cluster(2, name="soak", detached=True) as soak_cluster:
        if sys.argv[1:]:
            run_job(soak_cluster, *sys.argv[1:])
        else:
            soak_cluster.wait()
