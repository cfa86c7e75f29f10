"""The processes that save or load a checkpoint together."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from nbdist.collectives.world import get_world
from nbdist.errors import NbdistError
from nbdist.system.partial_jobs import filter_job_ranks
from nbdist.system.rank_format import format_rank_table
from nbdist.tracking.script import get_torchrun_placement

from ..backend.implicit_group import is_rank_process


class Peers:
    """The world's ranks, or torchrun's. A kernel is alone, as is the one rank that runs a cell.

    Args:
        label: The name of the call, for errors.
    """

    def __init__(self, label: str) -> None:
        self._label = label
        self._is_torchrun = bool(placement := get_torchrun_placement())
        if placement and not dist.is_initialized():
            raise NbdistError(f"under torchrun, call init_process_group() before {label}")
        if not placement and is_rank_process():
            world = get_world()
            is_alone = len(filter_job_ranks(world.ranks)) == 1
            placement = None if is_alone else (world.rank, world.size)
        self.rank, self.size = placement or (0, 1)

    def gather_results[T](self, function: Callable[[], T]) -> list[T]:
        """A collective that returns each rank's `function()`. If one raises, all ranks do."""
        try:
            result = function()
        except Exception as error:
            self._exchange_objects((None, f"{type(error).__name__}: {error}"))
            raise
        outcomes = self._exchange_objects((result, ""))
        if errors := {rank: error for rank, (_, error) in enumerate(outcomes) if error}:
            raise NbdistError(f"{self._label} failed on other ranks:\n{format_rank_table(errors)}")
        return [result for result, _ in outcomes]

    def broadcast_result[T](self, function: Callable[[], T]) -> T:
        """A collective that calls `function` on rank 0 only."""
        results: list[Any] = self.gather_results(lambda: None if self.rank else function())
        result: T = results[0]
        return result

    def _exchange_objects(self, value: Any) -> list[Any]:
        if self._is_torchrun:
            values = [None] * self.size
            dist.all_gather_object(values, value)
            return values
        return get_world().exchange_objects(value, self._label) if self.size > 1 else [value]
