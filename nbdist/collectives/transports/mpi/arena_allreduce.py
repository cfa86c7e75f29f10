"""The local phases of an allreduce whose data is in an arena, as gradients are.

The host leader reads and writes the local ranks' memory directly. The core's general algorithm
takes hundreds of synchronised steps, which are slow while a backward pass occupies the CPUs.
"""

from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import as_strided

from nbdist.core import Channel, reduce_arrays
from nbdist.system.interrupts import InterruptGuard

from ..base import Array, TransferGuard


class ArenaAllreduce:
    """One allreduce's reduction and broadcast among the ranks of a host.

    Args:
        target: The call's array, if it has exactly one and reduces it in place.
    """

    def __init__(
        self, channel: Channel, local_size: int, is_leader: bool, target: Array | None
    ) -> None:
        self._channel, self._is_leader = channel, is_leader
        self._location = 0
        """Identifies the position of `target` in an arena, or is 0 outside one."""
        self._local_arrays: list[Array] = []
        """On the leader, each local rank's `target`."""
        self.is_applicable = False
        """Whether all local ranks passed the same position in an arena. Set by `reduce_locally`."""
        if target is not None and target.flags.c_contiguous:
            self._location, stride = channel.locate_in_arena(target.ctypes.data)
            if self._location and is_leader:
                flat = target.reshape(-1).view(np.uint8)
                rows = as_strided(flat, (local_size, len(flat)), (stride, 1))
                self._local_arrays = [row.view(target.dtype).reshape(target.shape) for row in rows]

    def reduce_locally(self, op: str, label: str) -> list[Array]:
        """A collective that sets `is_applicable`. If true, the leader gets the host's result."""
        results = list(map(np.empty_like, self._local_arrays[:1]))
        locations_match = self._run_on_leader(
            "allreduce", label, lambda: reduce_arrays(self._local_arrays, results[0], op)
        )
        self.is_applicable = locations_match and bool(self._location)
        return results

    def broadcast_locally(self, results: list[Array]) -> None:
        """A collective that copies the leader's `results` to each local rank's `target`."""

        def write_results() -> None:
            for array in self._local_arrays:
                if array.ctypes.data != results[0].ctypes.data:
                    array[...] = results[0]

        self._run_on_leader("broadcast", "", write_results)

    def _run_on_leader(self, name: str, label: str, access_arena: Callable[[], None]) -> bool:
        """Runs `access_arena` between two barriers, if `_location` matches on all local ranks."""

        def run_transfer(guard: TransferGuard) -> None:
            if self._location:
                interrupts.acquire_collectively(guard.synchronize)
                if self._is_leader:
                    access_arena()
                guard.synchronize()

        interrupts = InterruptGuard()
        try:
            return self._channel.run_guarded_transfer(name, 0, label, self._location, run_transfer)
        finally:
            interrupts.release()
