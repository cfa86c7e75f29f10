"""Benchmarks the algorithms: across hosts at 1 Gbit/s, with a slow rank, and for accuracy."""

import statistics
import time
from typing import Any

import psutil
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import nbdist
from nbdist.torch.algorithms.registry import ALGORITHMS as ALGORITHMS

from .hosts import enter_testbed, run_on_hosts
from .report import format_number, print_table
from .training import MODELS, create_mlp, create_training_step, time_interleaved

SEEDS = range(5)


def create_optimizer(
    name: str, model: nn.Module, uses_adam: bool, learning_rate: float, **options: Any
) -> Any:
    optimizer_class = torch.optim.Adam if uses_adam else torch.optim.SGD
    optimizer = optimizer_class(model.parameters(), learning_rate)
    return nbdist.torch.DistributedOptimizer(optimizer, model, algorithm=name, **options)


def time_step_across_hosts(name: str) -> tuple[float, float, float]:
    """Returns seconds per step for DDP on Gloo and for algorithm `name`, and its bytes per step."""
    nbdist.torch.init()
    create_model, shape = MODELS["4 x Linear(2048, 2048)"]
    model, x, is_qadam = create_model(), torch.randn(shape), name == "qadam"
    options = {"warmup_steps": 1} if is_qadam else {}
    optimizer = create_optimizer(name, model, is_qadam, 1e-4, **options)
    gloo_step = create_training_step("DDP on Gloo", create_model(), shape)

    def run_step() -> None:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    def get_bytes_sent() -> int:
        optimizer.algorithm.finish_background_task()
        nbdist.barrier()
        return psutil.net_io_counters(pernic=True)["eth0"].bytes_sent

    [gloo_seconds] = time_interleaved([gloo_step], round_count=3, warm_up_count=2)
    [nbdist_seconds] = time_interleaved([run_step], round_count=5, warm_up_count=3)
    initial_bytes = get_bytes_sent()
    for _ in range(20):
        run_step()
    return gloo_seconds, nbdist_seconds, (get_bytes_sent() - initial_bytes) / 20


def count_steps_with_slow_rank(name: str, seconds: float = 5) -> int:
    """Returns the total over all ranks. The last rank sleeps for 4x its compute time per step."""
    model, x = create_mlp(784, 1024, 1024, 10), torch.randn(64, 784)
    optimizer, step_count = create_optimizer(name, model, False, 1e-4), 0
    local_step = create_training_step("no communication", model, x.shape)
    [compute_seconds] = time_interleaved([local_step], round_count=3)
    deadline = nbdist.broadcast(time.time()) + seconds
    while time.time() < deadline if name == "async" else nbdist.broadcast(time.time() < deadline):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        time.sleep(4 * compute_seconds * (nbdist.rank() == nbdist.size() - 1))
        loss.backward()
        optimizer.step()
        step_count += 1
    return nbdist.allreduce(step_count)


def measure_digits_accuracy(name: str, seed: int, epochs: int = 100) -> float:
    """Trains the quickstart's model with algorithm `name`, and returns its test accuracy."""
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    x, test_x, y, test_y = train_test_split(
        images.float() / 16, labels, test_size=0.2, random_state=0
    )
    nbdist.seed(seed)
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Dropout(0.2), nn.Linear(256, 10))
    optimizer, shard_size = create_optimizer(name, model, True, 3e-4), len(x) // nbdist.size()
    for _ in range(epochs):
        for batch in (torch.randperm(shard_size) + nbdist.rank() * shard_size).split(16):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
            optimizer.step()
    optimizer.average_weights()
    return (model.eval()(test_x).argmax(1) == test_y).double().mean().item()


def main() -> None:
    if not enter_testbed("algorithms"):
        return
    with nbdist.Cluster(2, threads=1) as cluster:
        accuracies = {
            name: statistics.mean(
                cluster.run(measure_digits_accuracy, name, seed)[0] for seed in SEEDS
            )
            for name in ALGORITHMS
        }
        synchronous_steps, asynchronous_steps = (
            cluster.run(count_steps_with_slow_rank, n)[0] for n in ("gradient_allreduce", "async")
        )
    rows = []
    for name in ALGORITHMS:
        gloo_seconds, nbdist_seconds, bytes_sent = run_on_hosts(time_step_across_hosts, name)
        times = (
            format_number(1000 * nbdist_seconds),
            format_number(1000 * gloo_seconds),
            f"{gloo_seconds / nbdist_seconds:.1f}x",
        )
        rows.append([name, *times, format_number(bytes_sent / 1e6), f"{accuracies[name]:.1%}"])
    header = ["", "a step, ms", "DDP on Gloo", "times as fast", "MB a step", "digits"]
    print_table("The algorithms", header, rows)
    ratio = asynchronous_steps / synchronous_steps
    print(f"\nWith one of 2 ranks slowed fivefold, async takes {ratio:.1f}x the samples.")
