"""A device backend for ranks that share a GPU, which NCCL refuses.

Each rank has a slot that all ranks can read, and publishes its data there a chunk at a time. It
alternates between the slot's two halves: once all ranks have published a chunk, all have finished
reading the previous one.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, cycle
from typing import NamedTuple

from torch import Tensor

from nbdist.system.accelerator import synchronize_stream

from ..base import TransferGuard
from .backend import reduce_tensors, view_as_bytes


class _Read(NamedTuple):
    """Fills `target` from the data of `peer`, starting at the byte `offset` of that."""

    peer: int
    offset: int
    target: Tensor


class SlotBackend:
    """`slots` has a byte tensor for each rank, on the GPU or in host memory."""

    def __init__(self, slots: Sequence[Tensor], rank: int) -> None:
        self._slot_halves = cycle(zip(*(slot.chunk(2) for slot in slots), strict=True))
        self._chunk_bytes = len(slots[0]) // 2
        self._rank = rank

    def allreduce(self, flat: Tensor, op: str, guard: TransferGuard) -> None:
        source = view_as_bytes(flat)
        for offset, published in self._publish_chunks(source, len(source), guard):
            chunk = source[offset : offset + self._chunk_bytes]
            parts = [
                chunk
                if peer == self._rank
                else half[: len(chunk)].to(flat.device, non_blocking=True)
                for peer, half in enumerate(published)
            ]
            reduce_tensors([part.view(flat.dtype) for part in parts], op, chunk.view(flat.dtype))

    def broadcast(self, flat: Tensor, root: int, guard: TransferGuard) -> None:
        if root == self._rank:
            self._exchange_bytes(flat, len(flat), [], guard)
        else:
            self._exchange_bytes(flat[:0], len(flat), [_Read(root, 0, flat)], guard)

    def allgather(self, parts: Sequence[Tensor], guard: TransferGuard) -> None:
        reads = [_Read(peer, 0, part) for peer, part in enumerate(parts) if peer != self._rank]
        self._exchange_bytes(parts[self._rank], max(map(len, parts)), reads, guard)

    def alltoall(
        self, output: Tensor, source: Tensor, byte_counts: list[list[int]], guard: TransferGuard
    ) -> None:
        bounds = list(accumulate((row[self._rank] for row in byte_counts), initial=0))
        reads = [
            _Read(peer, sum(row[: self._rank]), output[bounds[peer] : bounds[peer + 1]])
            for peer, row in enumerate(byte_counts)
        ]
        self._exchange_bytes(source, max(map(sum, byte_counts)), reads, guard)

    def close(self) -> None:
        """Does nothing, since no GPU work ever waits for a peer."""

    def _exchange_bytes(
        self, source: Tensor, max_bytes: int, reads: list[_Read], guard: TransferGuard
    ) -> None:
        for chunk_start, published in self._publish_chunks(source, max_bytes, guard):
            for peer, offset, target in reads:
                start = max(chunk_start, offset)
                end = min(chunk_start + self._chunk_bytes, offset + len(target))
                if start < end:
                    piece = published[peer][start - chunk_start : end - chunk_start]
                    target[start - offset : end - offset].copy_(piece, non_blocking=True)

    def _publish_chunks(
        self, source: Tensor, max_bytes: int, guard: TransferGuard
    ) -> Iterator[tuple[int, Sequence[Tensor]]]:
        """Yields each offset with all ranks' chunks. `max_bytes` is the longest rank's length."""
        for offset in range(0, max_bytes, self._chunk_bytes):
            halves, chunk = next(self._slot_halves), source[offset : offset + self._chunk_bytes]
            halves[self._rank][: len(chunk)].copy_(chunk, non_blocking=True)
            synchronize_stream(source.device)
            guard.synchronize()
            yield offset, halves
