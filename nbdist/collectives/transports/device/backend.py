"""The interface of whatever moves flat tensors between the ranks' devices, and shared helpers."""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from ..base import TransferGuard

_OPERATORS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "mean": torch.add,
    "min": torch.minimum,
    "max": torch.maximum,
    "prod": torch.mul,
}


class DeviceBackend(Protocol):
    """Moves data once all ranks have committed to a call.

    Ranks are indices in the group. `allreduce` takes any dtype, and the others take bytes.
    """

    def allreduce(self, flat: Tensor, op: str, guard: TransferGuard) -> None: ...

    def broadcast(self, flat: Tensor, root: int, guard: TransferGuard) -> None: ...

    def allgather(self, parts: Sequence[Tensor], guard: TransferGuard) -> None:
        """Fills `parts[i]` from rank i."""

    def alltoall(
        self, output: Tensor, source: Tensor, byte_counts: list[list[int]], guard: TransferGuard
    ) -> None:
        """Rank i sends `byte_counts[i][j]` bytes of its `source` to rank j."""

    def close(self) -> None:
        """Aborts any transfer in progress, without the peers' cooperation."""


def reduce_tensors(parts: Sequence[Tensor], op: str, out: Tensor) -> None:
    """Reduces in rank order, so that all ranks get the same bits, and in float32 or wider.

    `out` may be one of `parts`.
    """
    first, *others = parts
    is_narrow = first.is_floating_point() and first.itemsize < 4
    if is_narrow or not others:
        total = functools.reduce(_OPERATORS[op], others, first.float() if is_narrow else first)
        out.copy_(total / len(parts) if op == "mean" else total)
        return
    _OPERATORS[op](functools.reduce(_OPERATORS[op], others[:-1], first), others[-1], out=out)
    if op == "mean":
        out /= len(parts)


def view_as_bytes(flat: Tensor) -> Tensor:
    # An empty tensor may have any stride, which view() would refuse.
    return flat.view(torch.uint8) if flat.numel() else flat.new_empty(0, dtype=torch.uint8)
