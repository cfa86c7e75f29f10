"""Seeds the random generators, and stores the seed for the orders that all ranks share."""

import importlib.util
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
lazy import torch

from nbdist.system import partial_jobs

from .world import rank
from .world_scopes import register_world_scope


@dataclass(frozen=True, eq=False)
class SharedSeed:
    """The argument of one call of `seed`. Two calls' records are never equal."""

    value: int


shared_seed = SharedSeed(0)


def seed(n: int) -> None:
    """Seeds `random`, NumPy and torch, reproducibly and differently on each rank.

    It also selects the order of each `ShardedSampler` that has no seed of its own, unless the cell
    runs on only some ranks.

    Args:
        n: A non-negative integer, the same on all ranks.

    Example:
        nbdist.seed(0)
    """
    global shared_seed
    rank_seed = compute_rank_seed(n)
    random.seed(rank_seed)
    np.random.seed(rank_seed)
    if importlib.util.find_spec("torch"):
        torch.manual_seed(rank_seed)
    if not partial_jobs.excluded_ranks:
        shared_seed = SharedSeed(n)


@contextmanager
def _restore_shared_seed() -> Iterator[None]:
    """It must stay equal on all of the cluster's ranks."""
    global shared_seed
    previous = shared_seed
    try:
        yield
    finally:
        shared_seed = previous


register_world_scope(_restore_shared_seed)


def compute_rank_seed(n: int) -> int:
    """Hashes `n` first, so that rank 1 with seed 0 differs from rank 0 with seed 1."""
    return (int(np.random.SeedSequence(n).generate_state(1)[0]) + rank()) % 2**32
