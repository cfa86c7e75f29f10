"""Horovod's compressors, which convert a tensor before a reduction and back after it."""

from collections.abc import Sequence

import torch
from torch import Tensor


class NoneCompressor:
    """Leaves tensors unchanged."""

    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, torch.dtype | None]:
        """Returns `tensor`, and the `ctx` for `decompress`."""
        return tensor, None

    @staticmethod
    def decompress(tensor: Tensor, ctx: torch.dtype | None) -> Tensor:
        """Returns `tensor` in its original dtype, given the `ctx` from `compress`."""
        return tensor if ctx is None else tensor.to(ctx)


class FP16Compressor(NoneCompressor):
    """Sends floating-point tensors as float16."""

    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, torch.dtype | None]:
        """Returns `tensor`, as float16 if it is floating-point, and the `ctx` for `decompress`."""
        return tensor.half() if tensor.is_floating_point() else tensor, tensor.dtype


def has_overflowed(outputs: Sequence[Tensor], compression: object) -> bool:
    """Whether float16 may have been too narrow for a reduction's `outputs`."""
    return compression is FP16Compressor and not all(output.isfinite().all() for output in outputs)


class Compression:
    """The built-in values for a `compression` parameter: `none` and `fp16`.

    Example:
        >>> mean = hvd.allreduce(gradient, compression=hvd.Compression.fp16)
    """

    none = NoneCompressor
    fp16 = FP16Compressor
