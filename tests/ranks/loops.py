"""Training loops that run both on the ranks and in a single reference process.

Each takes a model, a function that wraps its optimizer, and the ranks whose batches it uses.
"""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

BATCH_SIZE = 4


class MixedModel(nn.Module):
    """Mixes dtypes and memory formats. Only rank 1 uses `extra`, and no rank uses `unused`."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.conv = nn.Conv2d(2, 4, 2).double().to(memory_format=torch.channels_last)
        self.wide = nn.Linear(16, 300).double()
        self.head = nn.Linear(300, 1)  # float32, unlike the layers above
        self.extra = nn.Linear(1, 1)
        self.unused = nn.Linear(1, 1)

    def forward(self, x, rank):
        y = self.head(self.wide(self.conv(x).flatten(1)).tanh().float())
        return self.extra(y) if rank == 1 else y


def compute_loss(model, ranks, step):
    def compute_rank_loss(rank):
        generator = torch.Generator().manual_seed(100 * step + rank)
        x = torch.randn(BATCH_SIZE, 2, 3, 3, dtype=torch.float64, generator=generator)
        return (model(x, rank) - 1).square().mean()

    return sum(map(compute_rank_loss, ranks)) / len(ranks)


def train_with_momentum(model, wrap_optimizer, ranks):
    optimizer = wrap_optimizer(
        torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=0.1)
    )
    for step in range(6):
        optimizer.zero_grad(set_to_none=step < 3)
        compute_loss(model, ranks, step).backward()
        optimizer.step()


def train_with_clipping_and_scheduler(model, wrap_optimizer, ranks):
    optimizer = wrap_optimizer(torch.optim.SGD(model.parameters(), 0.1))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for step in range(6):
        compute_loss(model, ranks, step).backward()
        if step % 2:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            scheduler.step()
            model.zero_grad()


def train_with_closure(model, wrap_optimizer, ranks):
    optimizer = wrap_optimizer(
        torch.optim.LBFGS(model.wide.parameters(), max_iter=3, line_search_fn="strong_wolfe")
    )

    def evaluate_loss():
        optimizer.zero_grad()
        loss = compute_loss(model, ranks, 0)
        loss.backward()
        return loss

    optimizer.step(evaluate_loss)


def train_with_added_parameters(model, wrap_optimizer, ranks):
    model.conv.requires_grad_(False)
    optimizer = wrap_optimizer(
        torch.optim.SGD([*model.conv.parameters(), *model.head.parameters()], 0.01)
    )
    for step in range(4):
        if step == 1:
            model.conv.requires_grad_(True)
        if step == 2:
            optimizer.add_param_group({"params": model.wide.parameters()})
        model.zero_grad()
        compute_loss(model, ranks, step).backward()
        optimizer.step()


def train_with_assigned_gradients(model, wrap_optimizer, ranks):
    optimizer = wrap_optimizer(torch.optim.SGD([model.head.weight], 0.01))
    for step in range(3):
        [model.head.weight.grad] = torch.autograd.grad(
            compute_loss(model, ranks, step), model.head.weight
        )
        optimizer.step()


def run_scaled_steps_with_overflow(model, optimizer, ranks):
    scaler = torch.amp.GradScaler(model.head.weight.device.type)
    for step in range(3):
        optimizer.zero_grad()
        factor = torch.inf if step == 1 and 0 in ranks else 1
        scaler.scale(compute_loss(model, ranks, step) * factor).backward()
        scaler.step(optimizer)
        scaler.update()


def train_with_fused_overflow(model, wrap_optimizer, ranks):
    run_scaled_steps_with_overflow(
        model, wrap_optimizer(torch.optim.SGD(model.head.parameters(), 0.01, fused=True)), ranks
    )


def train_with_rewrapping(model, wrap_optimizer, ranks):
    optimizer = wrap_optimizer(torch.optim.SGD(model.parameters(), 0.01, momentum=0.9))
    for step in range(3):
        state = copy.deepcopy(optimizer.state_dict())
        optimizer = wrap_optimizer(wrap_optimizer(torch.optim.SGD(model.parameters(), 1)))
        optimizer.load_state_dict(state)
        optimizer.zero_grad()
        compute_loss(model, ranks, step).backward()
        optimizer.step()


def train_with_accumulation(model, wrap_optimizer, ranks, average=False, clip=False):
    """Runs 8 passes with backward_passes_per_step=3, so the last step has only 2."""
    optimizer = wrap_optimizer(
        torch.optim.SGD(model.parameters(), 0.01),
        backward_passes_per_step=3,
        average_aggregated_gradients=average,
    )
    is_reference = type(optimizer) is torch.optim.SGD
    for steps in [0, 1, 2], [3, 4, 5], [6, 7]:
        model.zero_grad()
        for step in steps:
            (
                compute_loss(model, ranks, step) / (len(steps) if average and is_reference else 1)
            ).backward()
        if clip:
            if not is_reference:
                optimizer.synchronize()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()


def train_with_averaged_accumulation(model, wrap_optimizer, ranks):
    train_with_accumulation(model, wrap_optimizer, ranks, average=True)


def train_with_clipped_accumulation(model, wrap_optimizer, ranks):
    train_with_accumulation(model, wrap_optimizer, ranks, average=True, clip=True)


def train_with_discarded_pass(model, wrap_optimizer, ranks):
    optimizer = wrap_optimizer(
        torch.optim.SGD(model.parameters(), 0.01),
        backward_passes_per_step=2,
        average_aggregated_gradients=True,
    )
    for step in range(2):
        model.zero_grad()
        compute_loss(model, ranks, step).backward()
    optimizer.step()


def train_with_overflow_in_partial_accumulation(model, wrap_optimizer, ranks):
    optimizer = wrap_optimizer(
        torch.optim.SGD(model.head.parameters(), 0.01), backward_passes_per_step=4
    )
    run_scaled_steps_with_overflow(model, optimizer, ranks)


def train_with_reentrant_checkpoints(model, wrap_optimizer, ranks):
    optimizer = wrap_optimizer(
        torch.optim.SGD(model.parameters(), 0.01),
        backward_passes_per_step=2,
        average_aggregated_gradients=True,
    )
    divisor = 2 if type(optimizer) is torch.optim.SGD else 1
    for step in range(2):
        for rank in ranks:
            x = torch.full([1], rank + step + 1.0, requires_grad=True)
            for _ in range(3):
                x = checkpoint(
                    lambda x: checkpoint(model.extra, x, use_reentrant=True), x, use_reentrant=True
                )
            (x / len(ranks) / divisor).backward()
    optimizer.step()


def train_with_failed_pass(model, wrap_optimizer, ranks):
    optimizer = wrap_optimizer(torch.optim.SGD(model.parameters(), 0.1))
    hook = model.conv.weight.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        compute_loss(model, ranks, 0).backward()
    hook.remove()
    model.zero_grad()
    compute_loss(model, ranks, 1).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()


TRAINING_LOOPS = [
    train_with_momentum,
    train_with_clipping_and_scheduler,
    train_with_closure,
    train_with_added_parameters,
    train_with_assigned_gradients,
    train_with_fused_overflow,
    train_with_rewrapping,
    train_with_accumulation,
    train_with_averaged_accumulation,
    train_with_clipped_accumulation,
    train_with_discarded_pass,
    train_with_overflow_in_partial_accumulation,
    train_with_reentrant_checkpoints,
    train_with_failed_pass,
]
