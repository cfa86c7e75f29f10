"""`nbdist.torch.device`."""

import torch

from nbdist.collectives import local_rank
from nbdist.collectives import world as world_module
from nbdist.system import accelerator


def device() -> torch.device:
    """Selects this rank's GPU as the current one.

    A host's ranks take the visible GPUs round-robin, and share them if there are too few. A rank
    keeps its GPU in a trial or task.

    Returns:
        That GPU, or the CPU if there is none.

    Example:
        model = torch.nn.Linear(8, 1).to(nbdist.torch.device())
    """
    accelerator.select_device(get_cluster_local_rank())
    current_device: torch.device = accelerator.get_current_device()
    return current_device


def get_cluster_local_rank() -> int:
    """Unlike `local_rank`, it does not begin at 0 in each trial or task."""
    world = world_module.current_world
    return world.host.launch_local_rank if world else local_rank()
