"""A device backend for ranks that share GPUs on several hosts: Gloo, on copies in host memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..base import TransferGuard
from .group_interface import DeviceGroup
from .process_group import ProcessGroupBackend


class StagingBackend:
    """Gloo itself takes only CUDA's tensors. Creating one is a collective of `group`."""

    def __init__(self, group: DeviceGroup, _device: torch.device) -> None:
        self._gloo = ProcessGroupBackend(group, torch.device("cpu"))

    def allreduce(self, flat: Tensor, op: str, guard: TransferGuard) -> None:
        self._gloo.allreduce(copy := flat.cpu(), op, guard)
        flat.copy_(copy)

    def broadcast(self, flat: Tensor, root: int, guard: TransferGuard) -> None:
        self._gloo.broadcast(copy := flat.cpu(), root, guard)
        flat.copy_(copy)

    def allgather(self, parts: Sequence[Tensor], guard: TransferGuard) -> None:
        self._gloo.allgather(copies := [part.cpu() for part in parts], guard)
        for part, copy in zip(parts, copies, strict=True):
            part.copy_(copy)

    def alltoall(
        self, output: Tensor, source: Tensor, byte_counts: list[list[int]], guard: TransferGuard
    ) -> None:
        copy = torch.empty_like(output, device="cpu")
        self._gloo.alltoall(copy, source.cpu(), byte_counts, guard)
        output.copy_(copy)

    def close(self) -> None:
        self._gloo.close()
