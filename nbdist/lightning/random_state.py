"""The global random generators: equal on all ranks for splits and weights, different for noise."""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from nbdist.collectives import broadcast_object, rank
from nbdist.system import accelerator


@dataclass
class RandomState:
    """The state of the CPU generators. Reading the GPU's would initialize it."""

    python_state: tuple[Any, ...]
    numpy_state: Any
    torch_state: torch.Tensor

    @classmethod
    def capture_state(cls) -> Self:
        return cls(random.getstate(), np.random.get_state(), torch.get_rng_state())

    @classmethod
    def from_seed(cls, seed: int) -> Self:
        return cls(
            random.Random(seed).getstate(),
            np.random.RandomState(seed).get_state(),
            torch.Generator().manual_seed(seed).get_state(),
        )

    def restore_state(self) -> None:
        random.setstate(self.python_state)
        np.random.set_state(self.numpy_state)
        torch.set_rng_state(self.torch_state)

    @contextmanager
    def activate_generators(self) -> Iterator[None]:
        """Draws from this state, which advances, and leaves the global generators as they were."""
        previous_state = self.capture_state()
        self.restore_state()
        try:
            yield
        finally:
            vars(self).update(vars(self.capture_state()))
            previous_state.restore_state()


def derive_seed() -> int:
    """A seed from torch's CPU generator and the rank. It does not advance the generator."""
    return zlib.crc32(torch.get_rng_state().numpy().tobytes() + str(rank()).encode())


def separate_random_states() -> None:
    """Reseeds all ranks but rank 0, whose sequence stays that of one process."""
    if rank() != 0:
        accelerator.seed_generators(seed := derive_seed())
        RandomState.from_seed(seed).restore_state()


def create_shared_random_state() -> RandomState:
    """Returns a new state that is equal on all ranks. This is a collective."""
    return RandomState.from_seed(broadcast_object(int(torch.randint(2**32, ()))))


class RandomStateSharing:
    """Lets all ranks draw rank 0's random numbers between `start_sharing` and `stop_sharing`."""

    def __init__(self) -> None:
        self._own_state: RandomState | None = None

    def start_sharing(self) -> None:
        """This is a collective."""
        own_state = RandomState.capture_state()
        shared_state = broadcast_object(own_state)
        if rank() != 0:
            self._own_state = self._own_state or own_state
            shared_state.restore_state()

    def stop_sharing(self) -> None:
        if self._own_state:
            self._own_state.restore_state()
        self._own_state = None
