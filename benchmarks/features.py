"""The rank side of the `interfaces` benchmark. As a script, prints one interface's times."""

import json
import logging
import sys
import time
import warnings
from collections.abc import Callable

import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.utils.data import DataLoader

import nbdist
import nbdist.horovod as hvd
from nbdist.lightning.environment import NbdistEnvironment

from .training import create_gloo_baseline, create_mlp, create_training_step, time_interleaved

type Times = dict[str, list[float]]
"""By feature: nbdist's and the baseline's seconds."""

TENSOR_LENGTHS = {"56 B": 14, "12 MB": 3_000_002}
MODELS = {
    "a step, 9,000 weights": (lambda: create_mlp(40, 100, 50, 3), (24, 40)),
    "a step, 12 million": (lambda: create_mlp(*[700, 1400] * 6, 700), (12, 700)),
}
TRAINING_METHOD_BY_INTERFACE = {
    "nbdist": "DistributedOptimizer",
    "backend": "DDP on nbdist",
    "Horovod": "Horovod layer",
}


def create_collective_calls(
    interface: str, x: Tensor, group: object = None
) -> dict[str, Callable[[], object]]:
    if interface == "nbdist":
        return {
            "allreduce": lambda: nbdist.allreduce(x, inplace=True),
            "broadcast": lambda: nbdist.broadcast(x, inplace=True),
            "allgather": lambda: nbdist.allgather(x),
            "alltoall": lambda: nbdist.alltoall(x),
            "reduce_scatter": lambda: nbdist.reduce_scatter(x),
            "allgather_object": lambda: nbdist.allgather_object(x.numpy()),
        }
    if interface == "Horovod":
        return {
            "allreduce": lambda: hvd.allreduce_(x, op=hvd.Sum),
            "broadcast": lambda: hvd.broadcast_(x, 0),
            "allgather": lambda: hvd.allgather(x),
            "alltoall": lambda: hvd.alltoall(x),
            "reduce_scatter": lambda: hvd.reducescatter(x, op=hvd.Sum),
            "allgather_object": lambda: hvd.allgather_object(x.numpy()),
        }
    gather_output, alltoall_output, scatter_output = (
        x.new_empty(int(len(x) * factor)) for factor in (2, 1, 0.5)
    )
    return {
        "allreduce": lambda: dist.all_reduce(x, group=group),
        "broadcast": lambda: dist.broadcast(x, 0, group=group),
        "allgather": lambda: dist.all_gather_single(gather_output, x, group=group),
        "alltoall": lambda: dist.all_to_all_single(alltoall_output, x, group=group),
        "reduce_scatter": lambda: dist.reduce_scatter_single(scatter_output, x, group=group),
        "allgather_object": lambda: dist.all_gather_object([None] * 2, x.numpy(), group=group),
    }


def time_features(interface: str) -> Times:
    warnings.simplefilter("ignore")
    nbdist.torch.init()
    hvd.init()
    gloo_group = create_gloo_baseline()
    if interface == "Lightning":
        return {
            name: time_fits(create_model, shape, gloo_group)
            for name, (create_model, shape) in MODELS.items()
        }
    pairs = {}
    for size, length in TENSOR_LENGTHS.items():
        x = torch.zeros(length)
        nbdist_calls = create_collective_calls(interface, x)
        gloo_calls = create_collective_calls("backend", x, gloo_group)
        pairs |= {
            f"{name}, {size}": [nbdist_calls[name], gloo_calls[name]] for name in nbdist_calls
        }
    pairs = dict(sorted(pairs.items(), key=lambda item: item[0].split()[0]))
    for name, (create_model, shape) in MODELS.items():
        pairs[name] = [
            create_training_step(method, create_model(), shape)
            for method in (TRAINING_METHOD_BY_INTERFACE[interface], "DDP on Gloo")
        ]
    return {name: time_interleaved(pair, 7, 0.05) for name, pair in pairs.items()}


class TimedModule(lightning.LightningModule):
    """A LightningModule that records the start time of each training step."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net, self.step_start_times = net, []

    def training_step(self, x: Tensor) -> Tensor:
        self.step_start_times.append(time.perf_counter())
        self.log("loss", loss := self.net(x).square().mean())
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 1e-4)


def time_fits(
    create_model: Callable[[], nn.Module], shape: tuple[int, ...], gloo_group: object
) -> list[float]:
    """Returns the seconds per step with nbdist's strategy and with Lightning's DDP on Gloo."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    disabled_options = (
        "logger",
        "enable_checkpointing",
        "enable_progress_bar",
        "enable_model_summary",
    )
    quiet_options = dict.fromkeys(disabled_options, False)

    def time_fit(strategy: object) -> float:
        model = TimedModule(create_model())
        trainer = lightning.Trainer(strategy=strategy, devices=2, max_epochs=1, **quiet_options)
        batch = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        trainer.fit(model, DataLoader([batch] * 120, batch_size=None))
        return nbdist.allreduce(
            (model.step_start_times[-1] - model.step_start_times[-41]) / 40, "max"
        )

    def create_ddp_strategy() -> DDPStrategy:
        options = {"process_group": gloo_group, "gradient_as_bucket_view": True}
        return DDPStrategy(cluster_environment=NbdistEnvironment(), **options)

    rounds = [[time_fit("nbdist"), time_fit(create_ddp_strategy())] for _ in range(5)]
    return torch.tensor(rounds).median(0)[0].tolist()


if __name__ == "__main__":
    times = time_features(sys.argv[1])
    if nbdist.rank() == 0:
        print(json.dumps(times))
