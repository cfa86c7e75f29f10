"""What each rank stores in a checkpoint besides tensors."""

import random
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch

from nbdist.system import accelerator

from ..sampler_positions import Position

type Kind = Literal["model", "optimizer", "stateful object", "plain value"]


class Entry(NamedTuple):
    """One argument of `save_checkpoint`."""

    kind: Kind
    pickled_state: bytes
    """Its tensors are references by key."""
    layout: dict[str, str]
    """What an object must have in common with the saved one, such as each parameter's shape."""
    is_data_parallel: bool
    """Whether the ranks train it together, so that rank 0's state stands for all."""


class RandomState(NamedTuple):
    python_state: tuple[Any, ...]
    numpy_state: Any
    torch_state: torch.Tensor
    device_state: torch.Tensor | None

    @classmethod
    def capture_state(cls) -> Self:
        device_state = accelerator.get_generator_state()
        numpy_state = np.random.get_state(legacy=False)
        return cls(random.getstate(), numpy_state, torch.get_rng_state(), device_state)

    def restore_state(self) -> None:
        random.setstate(self.python_state)
        np.random.set_state(self.numpy_state)
        torch.set_rng_state(self.torch_state)
        if self.device_state is not None and accelerator.is_initialized():
            accelerator.set_generator_state(self.device_state)


class RankRecord(NamedTuple):
    entries: dict[str, Entry]
    stored_keys: dict[str, str]
    """For each tensor that is not stored under its own key, the key of this rank's copy."""
    random_state: RandomState
    shared_seed: int
    sampler_positions: list[Position]
    log_position: Any
