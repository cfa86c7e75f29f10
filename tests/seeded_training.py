"""Seeded AdamW training on 1 or 2 ranks, and its oracle in one process.

The loss is elementwise and a mean of two gradients is exact, so the oracle has the same bits.
"""

import torch
from torch import nn

import nbdist

WIDTH = 999
SAMPLES_PER_STEP = 2


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(2, 3, WIDTH))

    def forward(self, targets):
        return (self.weight - targets).square().mean()


def create_targets(step):
    return torch.randn(SAMPLES_PER_STEP, WIDTH, generator=torch.Generator().manual_seed(step))


def create_training(lr):
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    return model, nbdist.torch.DistributedOptimizer(optimizer, model)


def get_step_count(optimizer):
    [weight] = optimizer.param_groups[0]["params"]
    return int(optimizer.state.get(weight, {}).get("step", 0))


def run_step(model, optimizer, rank=0, size=1):
    """Returns the loss of this rank's samples."""
    optimizer.zero_grad()
    targets = create_targets(get_step_count(optimizer))[rank::size]
    loss = sum(map(model, targets)) / len(targets)
    loss.backward()
    optimizer.step()
    return loss.item()


def train_until_step(model, optimizer, step_count):
    while (step := get_step_count(optimizer)) < step_count:
        nbdist.log(loss=run_step(model, optimizer, nbdist.rank(), nbdist.size()), step=step)


def train_in_one_process(lr, step_count, fused=True):
    """Returns the model, the optimizer and the loss of each step."""
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), lr, fused=fused)
    return model, optimizer, [run_step(model, optimizer) for _ in range(step_count)]


def assert_matches_oracle(model, optimizer, lr, step_count):
    """Asserts the bits of torch's fused kernel, and the plain optimizer's options."""
    expected_model, expected_optimizer, _ = train_in_one_process(lr, step_count)
    state = optimizer.state_dict()
    torch.testing.assert_close(
        (model.weight, state["state"]),
        (expected_model.weight, expected_optimizer.state_dict()["state"]),
        rtol=0,
        atol=0,
    )
    assert state["param_groups"][0]["fused"] is None
    assert state["param_groups"][0]["lr"] == lr
