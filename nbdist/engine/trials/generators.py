"""Reseeds the notebook's own random generators for each trial, and restores them after it.

Restoring alone would give all trials the same numbers, or numbers that depend on the rank.
"""

import pickle
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from nbdist.collectives import allgather_object
from nbdist.collectives.group import create_subgroup
from nbdist.collectives.world import get_world

from .records import Record

GENERATOR_TYPES = (
    *("random.Random", "numpy.random.mtrand.RandomState", "torch._C.Generator"),
    "numpy.random.bit_generator.BitGenerator",
)


@dataclass
class _Entry:
    generator: Any
    state: bytes
    label: str
    """Identifies the generator on each rank."""
    is_replicated: bool = True


class GeneratorSet(Record):
    """The record of all generators of a snapshot."""

    def __init__(self) -> None:
        self._entries: list[_Entry] = []

    def add_generator(self, generator: Any, variable: str) -> None:
        if not isinstance(generator, random.SystemRandom):
            state = pickle.dumps(_get_state(generator))
            self._entries.append(_Entry(generator, state, f"{variable} {len(self._entries)}"))

    def find_replicas(self, ranks: Sequence[int]) -> None:
        """A collective of `ranks`. A generator that is equal on all of them stays so in a trial."""
        states = {(entry.label, entry.state) for entry in self._entries}
        world = get_world()
        group = world if len(ranks) == world.size else create_subgroup(world.host, ranks)
        common_states = states.intersection(*allgather_object(states, group=group))
        for entry in self._entries:
            entry.is_replicated = (entry.label, entry.state) in common_states

    def seed_generators(self, seed: str) -> None:
        for entry in self._entries:
            key = (
                entry.state if entry.is_replicated else f"{entry.label} {get_world().rank}".encode()
            )
            _seed_generator(entry.generator, xxhash.xxh3_64_intdigest(key + seed.encode()))

    def restore_state(self) -> None:
        for entry in self._entries:
            _set_state(entry.generator, pickle.loads(entry.state))


def _get_state(generator: Any) -> Any:
    if hasattr(generator, "manual_seed"):
        return generator.get_state().numpy()  # the pickle of a tensor includes its address
    return generator.__getstate__()


def _set_state(generator: Any, state: Any) -> None:
    if hasattr(generator, "manual_seed"):
        generator.set_state(generator.get_state().new_tensor(state))
    else:
        generator.__setstate__(state)


def _seed_generator(generator: Any, seed: int) -> None:
    if isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, np.random.BitGenerator):
        _set_state(generator, _get_state(type(generator)(seed)))
    elif isinstance(generator, np.random.RandomState):
        bit_generator = getattr(np.random, _get_state(generator)["bit_generator"])(seed)
        _set_state(generator, _get_state(np.random.RandomState(bit_generator)))
    else:
        generator.manual_seed(seed)
