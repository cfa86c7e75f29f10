"""Compares a training step through each interface with DDP on Gloo, on one-thread ranks."""

import copy
import itertools
import os
import re
import statistics
import timeit
from collections.abc import Callable
from functools import partial

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import nbdist
import nbdist.horovod as hvd
from nbdist.compat.torch_groups import CALL_HOOK_ID
from nbdist.system.allocator import retain_freed_memory

from .cases import RANK_COUNT
from .report import format_number, print_table


def create_mlp(*widths: int) -> nn.Module:
    layers = [
        (nn.Linear(inputs, outputs), nn.ReLU()) for inputs, outputs in itertools.pairwise(widths)
    ]
    return nn.Sequential(*[layer for pair in layers for layer in pair][:-1])


def create_transformer() -> nn.Module:
    layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0, batch_first=True)
    return nn.TransformerEncoder(layer, 4)


def create_convolutional_net() -> nn.Module:
    blocks = [
        nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU())
        for inputs, outputs in itertools.pairwise([3, 64, 128, 256, 512])
    ]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(2048, 10))


class SmallGpt2(nn.Module):
    """Transformers' GPT-2 with 4 layers of width 256. It derives its tokens from `x`."""

    def __init__(self) -> None:
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        sizes = {"vocab_size": 8192, "n_positions": 64, "n_embd": 256, "n_layer": 4, "n_head": 4}
        self.model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model((1000 * x.abs()).long(), use_cache=False).logits


MODELS = {
    "MLP 784-256-256-10": (lambda: create_mlp(784, 256, 256, 10), (32, 784)),
    "4 x Linear(2048, 2048)": (lambda: create_mlp(*[2048] * 5), (16, 2048)),
    "transformer": (create_transformer, (4, 32, 256)),
    "convolutional net": (create_convolutional_net, (16, 3, 32, 32)),
    "1,000 small tensors": (lambda: create_mlp(*[16] * 501), (8, 16)),
    "small GPT-2": (SmallGpt2, (2, 64)),
}
OPTIMIZERS = {
    "AdamW": torch.optim.AdamW,
    "AdamW, fused=True": partial(torch.optim.AdamW, fused=True),
    "SGD, fused=True": partial(torch.optim.SGD, fused=True),
}
TRAINING_METHODS = ["no communication", "DDP on Gloo", "DistributedOptimizer", "DDP on nbdist"]


def create_gloo_baseline() -> dist.ProcessGroup:
    """Returns a stock Gloo group. On a cluster's ranks, nbdist's hooks would slow the baseline."""
    group = dist.new_group(backend="gloo")
    group.unregister_pre_hook(CALL_HOOK_ID)
    group.unregister_post_hook(CALL_HOOK_ID)
    return group


def create_training_step(
    method: str, model: nn.Module, shape: tuple[int, ...], optimizer_name: str = "SGD, fused=True"
) -> Callable[[], None]:
    """Returns a function that trains a copy of `model` for one step, on an input of `shape`."""
    model, x = copy.deepcopy(model), torch.randn(shape, device=next(model.parameters()).device)
    optimizer = OPTIMIZERS[optimizer_name](model.parameters(), 1e-4)
    if method == "DistributedOptimizer":
        optimizer = nbdist.torch.DistributedOptimizer(optimizer, model)
    elif method == "Horovod layer":
        hvd.init()
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    elif method.startswith("DDP"):
        group = create_gloo_baseline() if method == "DDP on Gloo" else None
        model = DistributedDataParallel(model, process_group=group, gradient_as_bucket_view=True)

    def run_step() -> None:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return run_step


def time_interleaved(
    calls: list[Callable[[], object]],
    round_count: int = 15,
    round_seconds: float = 0.2,
    warm_up_count: int = 15,
) -> list[float]:
    """Returns each call's median seconds over alternating rounds, timed on the slowest rank."""

    def measure_seconds_per_call(call: Callable[[], object], call_count: int) -> float:
        nbdist.barrier()
        return nbdist.allreduce(timeit.timeit(call, number=call_count) / call_count, "max")

    call_counts = [
        max(3, round(round_seconds / measure_seconds_per_call(call, warm_up_count)))
        for call in calls
    ]
    rounds = [list(map(measure_seconds_per_call, calls, call_counts)) for _ in range(round_count)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def time_model(name: str) -> list[list[float]]:
    """Returns the seconds by optimizer and method."""
    nbdist.torch.init()
    torch.set_flush_denormal(True)  # or the deep model's denormal gradients would dominate
    create_model, shape = MODELS[name]
    model = create_model()
    return [
        time_interleaved(
            [create_training_step(method, model, shape, optimizer) for method in TRAINING_METHODS],
            round_count=11,
            round_seconds=0.1,
            warm_up_count=4,
        )
        for optimizer in OPTIMIZERS
    ]


def time_small_allreduce() -> list[float]:
    nbdist.torch.init()
    x, groups = torch.zeros(1), [create_gloo_baseline(), dist.group.WORLD]
    hvd.init()
    calls = [lambda group=group: dist.all_reduce(x, group=group) for group in groups]
    return time_interleaved([*calls, lambda: hvd.allreduce(x)])


def time_horovod_step() -> list[float]:
    nbdist.torch.init()
    create_model, shape = MODELS["MLP 784-256-256-10"]
    return time_interleaved(
        [
            create_training_step(method, create_model(), shape)
            for method in ("DDP on Gloo", "Horovod layer")
        ]
    )


def measure_memory_after_backward(method: str, retain_memory: bool) -> tuple[int, int]:
    """Returns this rank's proportional set size and the size of its gradients, in bytes."""
    nbdist.torch.init()
    create_model, shape = MODELS["4 x Linear(2048, 2048)"]
    if retain_memory:
        retain_freed_memory()
    model = create_model()
    run_step = create_training_step(method, model, shape)
    for _ in range(15):
        run_step()
    nbdist.barrier()
    return psutil.Process().memory_full_info().pss, sum(p.nbytes for p in model.parameters())


def run_on_new_cluster(function: Callable[..., object], *arguments: object) -> object:
    with nbdist.Cluster(RANK_COUNT, threads=1) as cluster:
        return cluster.run(function, *arguments)[0]


def format_overheads(times: list[float]) -> str:
    """Given the seconds of `TRAINING_METHODS`, formats nbdist's overheads relative to Gloo's."""
    compute_seconds, gloo_seconds, *nbdist_times = times
    return " / ".join(
        f"{(seconds - compute_seconds) / (gloo_seconds - compute_seconds):.0%}"
        for seconds in nbdist_times
    )


def format_step_times(times: list[float]) -> list[str]:
    _, gloo_seconds, *nbdist_times = times
    speedups = " / ".join(f"{gloo_seconds / seconds:.1f}x" for seconds in nbdist_times)
    return [
        *(format_number(1000 * seconds) for seconds in times),
        speedups,
        format_overheads(times),
    ]


def main() -> None:
    names = filter(re.compile(os.environ.get("ONLY", "")).search, MODELS)
    times_by_model = {name: run_on_new_cluster(time_model, name) for name in names}
    header = ["", *TRAINING_METHODS, "times as fast", "share of Gloo's overhead"]
    for index, optimizer in enumerate(OPTIMIZERS):
        rows = [[name, *format_step_times(times[index])] for name, times in times_by_model.items()]
        print_table(f"A step with {optimizer}, in ms", header, rows)
    if "ONLY" in os.environ:
        return

    gloo_seconds, backend_seconds, horovod_seconds = run_on_new_cluster(time_small_allreduce)
    pairs = {
        "dist.all_reduce of 4 B": (gloo_seconds, backend_seconds),
        "hvd.allreduce of 4 B": (gloo_seconds, horovod_seconds),
        "the MLP's step with hvd.DistributedOptimizer": run_on_new_cluster(time_horovod_step),
    }
    rows = []
    for name, (baseline_seconds, nbdist_seconds) in pairs.items():
        speedup = baseline_seconds / nbdist_seconds
        duration = format_number(nbdist_seconds * 1e6)
        rows.append([name, f"{duration} µs, {speedup:.1f}x Gloo's speed"])
    distributed_bytes, gradient_bytes = run_on_new_cluster(
        measure_memory_after_backward, "DistributedOptimizer", True
    )
    for retain_memory, name in (True, "extra memory"), (False, "… with what the allocator keeps"):
        local_bytes, _ = run_on_new_cluster(
            measure_memory_after_backward, "no communication", retain_memory
        )
        copy_count = (distributed_bytes - local_bytes) / gradient_bytes
        rows.append([name, f"{copy_count:.2f} copies of the gradients"])
    print_table("Besides", ["", "nbdist"], rows)
