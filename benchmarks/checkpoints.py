"""Compares the time for which saving stalls training with `torch.save`'s, on two ranks."""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import nbdist
from nbdist.system.background_write import finish_write

from .report import format_number, print_table

LAYER_COUNT = 10
TRIAL_COUNT = 5


def time_call(function: Callable[[], object]) -> float:
    """Returns the slowest rank's seconds."""
    nbdist.barrier()
    start = time.perf_counter()
    function()
    return nbdist.allreduce(time.perf_counter() - start, "max")


def time_saves(megabytes: float) -> dict[str, list[float]]:
    """Adam's two moments make the state three times as large as the weights."""
    width = round((megabytes * 1e6 / (3 * 4 * LAYER_COUNT)) ** 0.5)
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(LAYER_COUNT)))
    optimizer = nbdist.torch.DistributedOptimizer(torch.optim.Adam(model.parameters()), model)
    model(torch.ones(width)).sum().backward()
    optimizer.step()
    save_checkpoint = nbdist.torch.save_checkpoint  # its import is not timed
    times: dict[str, list[float]] = {"torch.save": [], "stall": [], "write": []}
    for _ in range(TRIAL_COUNT + 1):
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "state.pt")
            times["torch.save"].append(
                time_call(lambda: nbdist.rank() or torch.save(state, path))  # noqa: B023
            )
        times["stall"].append(time_call(lambda: save_checkpoint(model=model, optimizer=optimizer)))
        times["write"].append(time_call(finish_write))
    return times


def main(megabytes: float = 500) -> None:
    with nbdist.Cluster(2) as cluster:
        times = cluster.run(time_saves, megabytes)[0]
    baseline = statistics.median(times["torch.save"])
    seconds = {
        "torch.save on rank 0": baseline,
        "save_checkpoint": statistics.median(times["stall"][1:]),
        "… the first time, in new staging memory": times["stall"][0],
        "… its write and fsync, in the background": statistics.median(times["write"]),
    }
    print_table(
        f"Saving {megabytes:g} MB of weights and Adam's state on 2 ranks",
        ["", "ms", "relative to torch.save"],
        [
            [name, format_number(1000 * value), format_number(value / baseline)]
            for name, value in seconds.items()
        ],
    )
