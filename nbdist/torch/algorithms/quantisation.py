"""Min-max quantisation to 8 bits. The core computes it on the CPU, in float32."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nbdist import core
from nbdist.collectives import allgather, alltoall
from nbdist.collectives.group import Group


def quantise(values: Tensor) -> Tensor:
    """Encodes `values` in 8-bit steps between their minimum and maximum.

    Args:
        values: A real tensor of any shape. Infinities and NaN are preserved.

    Returns:
        A flat uint8 tensor on the CPU: 12 bytes for the range, then one for each value.

    Example:
        >>> quantise(torch.randn(100)).shape
        torch.Size([112])
    """
    return _quantise_chunks([_flatten_to_cpu_float32(values)])


def dequantise(codes: Tensor) -> Tensor:
    """Decodes the result of `quantise`.

    Args:
        codes: A tensor that `quantise` returned.

    Returns:
        The values to within half a quantisation step, as a flat float32 tensor on the CPU.

    Example:
        >>> approximation = dequantise(quantise(x)).view(x.shape)
    """
    values = torch.empty(len(codes) - core.RANGE_BYTES, dtype=torch.float32, device="cpu")
    core.dequantise(codes.numpy(), values.numpy(), 1, False)
    return values


def add_dequantised(flat: Tensor, codes: Tensor) -> None:
    """Adds the values of `codes` to `flat`, where possible without a temporary."""
    if flat.is_cpu and flat.dtype is torch.float32:
        core.dequantise(codes.numpy(), flat.numpy(), 1, True)
    else:
        flat += dequantise(codes).to(flat.device)


def quantised_mean(flat: Tensor, group: Group, weight: float = 1) -> None:
    """Replaces `flat` by its mean over `group`, sending 8 bits a value. This is a collective.

    `flat` is split into one chunk per rank. Rank j computes chunk j as
    Q(mean over i of Q(weight * chunk j of rank i)), where Q quantises and dequantises.

    Args:
        flat: A tensor of the same shape on all ranks, which is modified in place.
        group: The participating ranks.
        weight: The factor for this rank's values.

    Example:
        >>> def exchange_gradients(self, bucket):
        ...     quantised_mean(bucket, self.peers)
    """
    values = _flatten_to_cpu_float32(flat)
    chunks = (values if weight == 1 else values.mul_(weight)).tensor_split(group.size)
    code_lengths = [len(chunk) + core.RANGE_BYTES for chunk in chunks]
    local_chunk = chunks[group.rank]
    # As int8, since uint8 may hold a pickle, and so is hashed between hosts.
    sent_codes = _quantise_chunks(chunks).view(torch.int8)
    received_codes = alltoall(sent_codes, code_lengths, group=group).view(torch.uint8)
    for peer, codes in enumerate(received_codes.view(group.size, -1)):
        core.dequantise(codes.numpy(), local_chunk.numpy(), 1 / group.size, peer > 0)
    sent_codes = _quantise_chunks([local_chunk]).view(torch.int8)
    mean_codes = allgather(sent_codes, group=group).view(torch.uint8)
    for chunk, codes in zip(chunks, mean_codes.split(code_lengths), strict=True):
        core.dequantise(codes.numpy(), chunk.numpy(), 1, False)
    if values.data_ptr() != flat.data_ptr():
        flat.detach().copy_(values.view(flat.shape))


def _flatten_to_cpu_float32(values: Tensor) -> Tensor:
    return values.detach().reshape(-1).to("cpu", torch.float32).contiguous()


def _quantise_chunks(chunks: Sequence[Tensor]) -> Tensor:
    """Returns the concatenated codes of `chunks`, each with a separate range."""
    code_lengths = [len(chunk) + core.RANGE_BYTES for chunk in chunks]
    codes = torch.empty(sum(code_lengths), dtype=torch.uint8, device="cpu")
    for chunk, chunk_codes in zip(chunks, codes.split(code_lengths), strict=True):
        core.quantise(chunk.numpy(), chunk_codes.numpy())
    return codes
