"""Separates the samplers and buffers of a job with its own world from the notebook's.

Ranks run different numbers of such jobs, so none may advance a counter that they must agree on.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.utils.data import DistributedSampler

from nbdist.collectives.world import get_world
from nbdist.serialization.references import find_instances
from nbdist.system.scoped_state import preserve_mappings

from .optim.backward import suspend_claims
from .optim.buffers import suspend_synchronizers
from .partitions import suspend_pending_partitions
from .recovery.copies import preserve_copies
from .sampler import preserve_sampler_states
from .sampler_positions import suspend_positions


@contextmanager
def isolate_training_state() -> Iterator[None]:
    with (
        suspend_claims(),
        suspend_synchronizers(),
        suspend_pending_partitions(),
        suspend_positions(),
        preserve_sampler_states(),
        preserve_copies(),
        ExitStack() as stack,
    ):
        for sampler in find_instances(DistributedSampler):
            stack.enter_context(preserve_mappings(vars(sampler)))
            _reshard_sampler(sampler)
        yield


def _reshard_sampler(sampler: DistributedSampler[Any]) -> None:
    """One that was made for the cluster's ranks would give the job only a part of the data."""
    world, state = get_world(), vars(sampler)
    cluster = world.host.parent or world.host
    if (state.get("num_replicas"), state.get("rank")) == (cluster.size, cluster.rank):
        epoch, options = sampler.epoch, (sampler.shuffle, sampler.seed, sampler.drop_last)
        DistributedSampler.__init__(sampler, sampler.dataset, world.size, world.rank, *options)
        sampler.epoch = epoch
