"""Decides which rank writes which part of each tensor, and copies those parts to staging memory."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.distributed.checkpoint.utils import find_tensor_shard
from torch.distributed.tensor import DTensor

from nbdist.system.accelerator import is_on_device

_MIN_SPLIT_BYTES = 2**20
_INTEGER_DTYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32}

_staging_buffers: dict[Hashable, Tensor] = {}
"""Reused, since page faults in new memory take longer than the copy."""


class Chunk(NamedTuple):
    key: str
    global_shape: tuple[int, ...]
    offsets: tuple[int, ...]
    data: Tensor


def describe_shareable_tensors(
    tensors: Mapping[str, Tensor], replicated_keys: Collection[str]
) -> dict[str, Hashable]:
    """Ranks with equal descriptions of a key hold the same data, which is written once.

    A checksum is included, so that a replica that the user has modified keeps its own copy.
    """
    descriptions: dict[str, Hashable] = {}
    for key, tensor in tensors.items():
        if isinstance(tensor, DTensor):
            descriptions[key] = tuple(chunk.offsets for chunk in _list_shards(key, tensor))
        elif key in replicated_keys:
            descriptions[key] = tuple(tensor.shape), str(tensor.dtype), _compute_checksum(tensor)
    return descriptions


def select_chunks(
    tensors: Mapping[str, Tensor], descriptions: Sequence[Mapping[str, Hashable]], rank: int
) -> tuple[list[Chunk], dict[str, str]]:
    """Returns what `rank` writes, and its `stored_keys`. `descriptions` are those of each rank.

    A stored key ends in `@<rank>`, for the lowest rank that holds the tensor.
    Rank 0's have no suffix, so `torch.distributed.checkpoint.load` finds them.
    """
    holders: defaultdict[Hashable, list[int]] = defaultdict(list)
    for peer, peer_descriptions in enumerate(descriptions):
        for key, description in peer_descriptions.items():
            holders[key, description].append(peer)
    indices = {item: index for index, item in enumerate(holders)}
    chunks, stored_keys = [], {}
    for key, tensor in tensors.items():
        item = key, descriptions[rank].get(key)
        ranks = holders.get(item, [rank])
        first_rank = ranks[0]
        if isinstance(tensor, DTensor):
            first_rank = int(tensor.device_mesh.mesh.min())
            ranks = [peer for peer in ranks if peer in tensor.device_mesh.mesh]
        if first_rank:
            stored_keys[key] = f"{key}@{first_rank}"
        for shard in _list_shards(stored_keys.get(key, key), tensor):
            parts = enumerate(_split_chunk(shard, len(ranks)), indices.get(item, 0))
            chunks += [part for index, part in parts if ranks[index % len(ranks)] == rank]
    return chunks, stored_keys


def stage_chunks(chunks: Sequence[Chunk]) -> list[Chunk]:
    """Returns copies on the CPU, which are valid until the next call."""
    keys = [(chunk.key, chunk.offsets, chunk.data.shape, chunk.data.dtype) for chunk in chunks]
    for key in _staging_buffers.keys() - keys:
        del _staging_buffers[key]
    staged = []
    with torch.inference_mode(False):
        for key, chunk in zip(keys, chunks, strict=True):
            data = chunk.data
            if key not in _staging_buffers:
                _staging_buffers[key] = torch.empty(
                    data.shape, dtype=data.dtype, device="cpu", pin_memory=is_on_device(data)
                )
            staged.append(chunk._replace(data=_staging_buffers[key].copy_(data)))
    return staged


def _compute_checksum(tensor: Tensor) -> int:
    """Covers every element. A GPU reduces each row first, since a copy to the CPU is slow."""
    data = tensor.detach().resolve_conj().contiguous()
    if is_on_device(data) and data.ndim > 1 and data.numel():
        data = _sum_row_bits(data)
    flat_data = data.cpu().as_strided([data.numel()], [1])
    return xxhash.xxh3_64_intdigest(flat_data.view(torch.uint8).numpy().data)


def _sum_row_bits(data: Tensor) -> Tensor:
    """Sums the bit patterns of each row as integers, so that no change is lost to rounding."""
    dtype = _INTEGER_DTYPES.get(data.itemsize, torch.int64)
    return data.as_strided([data.numel()], [1]).view(dtype).view(len(data), -1).sum(1, dtype=dtype)


def _list_shards(key: str, tensor: Tensor) -> list[Chunk]:
    """Returns the parts of `tensor` that this rank holds."""
    shape = tuple(tensor.shape)
    if not isinstance(tensor, DTensor):
        return [Chunk(key, shape, (0,) * tensor.ndim, tensor)]
    shards = [
        Chunk(key, shape, tuple(item.index.offset or ()), find_tensor_shard(tensor, item.index))
        for item in create_default_local_save_plan({key: tensor}, is_coordinator=True).items
    ]
    return [shard for shard in shards if shard.data.numel() or not tensor.numel()]


def _split_chunk(chunk: Chunk, part_count: int) -> Iterator[Chunk]:
    """Splits a large chunk along its first dimension that has several elements."""
    if chunk.data.nbytes < _MIN_SPLIT_BYTES:
        yield chunk
        return
    dimension = next(index for index, length in enumerate(chunk.data.shape) if length > 1)
    offsets = list(chunk.offsets)
    for part in chunk.data.chunk(part_count, dimension):
        yield chunk._replace(offsets=tuple(offsets), data=part)
        offsets[dimension] += part.shape[dimension]
