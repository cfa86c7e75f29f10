"""CUDA tensors on 2 ranks, beside Gloo. With one GPU, the ranks share it."""

import os
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn

import nbdist

from .report import format_number, print_table
from .training import (
    TRAINING_METHODS,
    create_gloo_baseline,
    create_training_step,
    format_overheads,
    time_interleaved,
)

SIZES = {"4 B": 4, **{f"{n} MiB": n << 20 for n in (1, 4, 16, 64, 256)}}


class Bottleneck(nn.Module):
    def __init__(self, in_channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *[
                create_conv_norm(in_channels, width, 1, 1),
                nn.ReLU(),
                create_conv_norm(width, width, 3, stride),
                nn.ReLU(),
            ],
            create_conv_norm(width, 4 * width, 1, 1),
        )
        self.skip = (
            nn.Identity()
            if in_channels == 4 * width
            else create_conv_norm(in_channels, 4 * width, 1, stride)
        )

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.skip(x)).relu()


def create_conv_norm(in_channels: int, out_channels: int, size: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(in_channels, out_channels, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels))


def create_resnet50() -> nn.Module:
    layers, in_channels = [create_conv_norm(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in (64, 3), (128, 4), (256, 6), (512, 3):
        for block in range(blocks):
            layers.append(Bottleneck(in_channels, width, 2 if block == 0 and width > 64 else 1))
            in_channels = 4 * width
    return nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(in_channels, 1000)
    )


def add_device_sync(call: Callable[[], object]) -> Callable[[], object]:
    return lambda: (call(), torch.cuda.synchronize())


def time_allreduce() -> dict[str, list[float]]:
    nbdist.torch.init()
    gloo, device = create_gloo_baseline(), nbdist.torch.device()
    os.environ["NBDIST_GPU_TRANSPORT"] = "pinned"
    nbdist.allreduce(torch.ones(1, device=device), group=(pinned := nbdist.new_group([0, 1])))
    del os.environ["NBDIST_GPU_TRANSPORT"]

    def time_calls(x: Tensor) -> list[float]:
        calls = [
            lambda: dist.all_reduce(x, group=gloo),
            lambda: nbdist.allreduce(x, inplace=True),
            lambda: dist.all_reduce(x),
            lambda: nbdist.allreduce(x, inplace=True, group=pinned),
        ]
        return time_interleaved(
            list(map(add_device_sync, calls)), round_count=5, round_seconds=0.1, warm_up_count=3
        )

    return {name: time_calls(torch.randn(size // 4, device=device)) for name, size in SIZES.items()}


def time_resnet(methods: list[str]) -> list[float]:
    model = create_resnet50().to(nbdist.torch.device())
    steps = [
        add_device_sync(create_training_step(method, model, (32, 3, 224, 224)))
        for method in methods
    ]
    return time_interleaved(steps, round_count=7, round_seconds=0.4, warm_up_count=16)


def time_log() -> list[float]:
    x = torch.ones((), device=nbdist.torch.device())
    return time_interleaved([lambda: nbdist.log(x=x)], round_count=3)


def main() -> None:
    if not torch.cuda.is_available():
        print("\nThere is no GPU to measure.")
        return
    with nbdist.Cluster(2) as cluster:
        ranks = cluster.options(plot=False)
        reductions, steps = (
            ranks.run(time_allreduce)[0],
            ranks.run(time_resnet, TRAINING_METHODS)[0],
        )
        [log] = ranks.run(time_log)[0]
    with nbdist.Cluster(1) as cluster:
        [[plain, wrapped]] = cluster.run(time_resnet, ["no communication", "DistributedOptimizer"])
    print_table(
        f"allreduce on {torch.cuda.get_device_name()}, in µs, and times as fast as Gloo",
        ["", "Gloo", "nbdist.allreduce", "dist.all_reduce", "through pinned memory"],
        [
            [
                name,
                format_number(gloo * 1e6),
                *(f"{format_number(t * 1e6)} ({gloo / t:.1f}x)" for t in nbdist_times),
            ]
            for name, (gloo, *nbdist_times) in reductions.items()
        ],
    )
    print_table(
        "A step, in ms",
        ["", *TRAINING_METHODS, "share of Gloo's overhead"],
        [
            [
                "ResNet-50, 32 images a rank",
                *(format_number(1000 * t) for t in steps),
                format_overheads(steps),
            ]
        ],
    )
    cost = f"{wrapped / plain - 1:+.1%} of {format_number(1000 * plain)} ms"
    print(f"\nwrapping the optimizer on 1 rank: {cost}")
    print(f"log of a CUDA scalar: {format_number(log * 1e6)} µs")
