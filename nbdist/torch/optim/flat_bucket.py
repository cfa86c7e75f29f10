"""The bucket that copies gradients into a flat buffer, in shared memory or on a GPU."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from nbdist.collectives import allreduce, buffer
from nbdist.collectives.group import Group
from nbdist.collectives.operands import Operand, unwrap_tensor
from nbdist.compat.torch import copy_tensors, create_storage_use_counter, get_tensor_reference_count
from nbdist.system.accelerator import is_on_device

from .bucket import Bucket, is_packable

_CPU_BUCKET_BYTES = 8 << 20
_GPU_BUCKET_BYTES = 32 << 20
_MULTI_HOST_BUCKET_BYTES = 1 << 20  # so that the network is busy early in the pass
# Gradients up to these sizes are packed by one fused copy, which saves a call for each.
_CPU_FUSED_COPY_BYTES = 128 << 10
_GPU_FUSED_COPY_BYTES = 4 << 20
_CPU_CACHE_BYTES = 4 << 20


def partition_parameters(parameters: Sequence[Tensor], spans_hosts: bool) -> Iterator[list[Tensor]]:
    """Yields each bucket's parameters, which have one dtype and device.

    It starts from the last parameter, which is the usual order of a backward pass.
    """
    open_buckets: dict[object, list[Tensor]] = {}
    nbytes: dict[object, int] = {}
    cpu_bucket_bytes = _MULTI_HOST_BUCKET_BYTES if spans_hosts else _CPU_BUCKET_BYTES
    for parameter in reversed(parameters):
        key = parameter.dtype, parameter.device
        open_buckets.setdefault(key, []).append(parameter)
        nbytes[key] = nbytes.get(key, 0) + parameter.nbytes
        if nbytes[key] >= (_GPU_BUCKET_BYTES if is_on_device(parameter) else cpu_bucket_bytes):
            del nbytes[key]
            yield open_buckets.pop(key)
    yield from open_buckets.values()


class _FlatBuffer:
    """A view for each parameter's gradient, followed by the bucket's flags."""

    def __init__(self, tensor: Tensor, parameters: list[Tensor]) -> None:
        sizes = [parameter.numel() for parameter in parameters]
        self.tensor = tensor
        self.gradients, self.flags = tensor.split([sum(sizes), 2 * len(parameters) + 1])
        # It wraps the array instead of the tensor, which saves each step the tensor's bookkeeping.
        self.operand = Operand(unwrap_tensor(tensor, inplace=True), inplace=True)
        self.views = [
            _GradientView(segment, parameter)
            for segment, parameter in zip(self.gradients.split(sizes), parameters, strict=True)
        ]


class _GradientView:
    """One parameter's segment of a buffer, as a `tensor` that the user may get hold of.

    It has the parameter's strides, which autograd and fused optimizers expect of a gradient, and a
    separate storage object, whose uses are this gradient's alone.
    """

    def __init__(self, segment: Tensor, parameter: Tensor) -> None:
        self._segment, self._parameter = segment, parameter
        self._create_storage()
        self.tensor = self._base.detach()
        self._baseline_counts = get_tensor_reference_count(self.tensor), self._count_uses()

    def is_intact(self) -> bool:
        """False once the user has given `tensor` other memory, as by assigning its `data`."""
        return self.tensor.data_ptr() == self._address

    def is_referenced(self) -> bool:
        """Returns whether the user still holds `tensor`, or an alias or a NumPy array of it."""
        if not self.is_intact():
            if self._base.data_ptr() != self._address:  # `share_memory_` moves the storage itself
                self._create_storage()
            self.tensor = self._base.detach()
        counts = get_tensor_reference_count(self.tensor), self._count_uses()
        return counts != self._baseline_counts

    def _create_storage(self) -> None:
        alias = (
            from_dlpack(to_dlpack(self._segment)) if len(self._segment) else self._segment.clone()
        )
        strides = torch.empty_like(self._parameter, device="meta").stride()
        self._base = alias.as_strided(self._parameter.shape, strides).detach()
        self._address = self._base.data_ptr()
        self._count_uses = create_storage_use_counter(self._base)


class FlatBucket(Bucket):
    """The gradients of `parameters` in one flat buffer, whose views become their `.grad`.

    Gradients are copied in and out instead if the buffer has a compressed dtype. They also are,
    through a private buffer, while the user keeps an earlier gradient that lies in the shared one.
    """

    def __init__(
        self,
        parameters: list[Tensor],
        group: Group,
        compressed_dtype: torch.dtype | None,
        is_model_large: bool,
    ) -> None:
        dtype = parameters[0].dtype
        self._is_compressed = bool(compressed_dtype) and dtype in (torch.float32, torch.float64)
        if compressed_dtype and self._is_compressed:
            dtype = compressed_dtype
        length = sum(parameter.numel() + 2 for parameter in parameters) + 1
        is_on_gpu = is_on_device(parameters[0])
        self._shared_buffer = _FlatBuffer(
            group.validate_arguments(lambda: parameters[0].new_zeros(length, dtype=dtype))
            if is_on_gpu
            else buffer(length, dtype, group=group),
            parameters,
        )
        self.buffer = self._shared_buffer
        """The buffer that `pack_gradients` last filled."""
        super().__init__(parameters, group, self.buffer.flags)
        # Freeing large gradients one by one fragments the heap. Only for a large model does the
        # saved memory outweigh that.
        max_bytes = math.inf if is_model_large or is_on_gpu else _CPU_CACHE_BYTES
        min_bytes = _GPU_FUSED_COPY_BYTES if is_on_gpu else _CPU_FUSED_COPY_BYTES
        self._is_packed_early = [
            not self._is_compressed and min_bytes < p.nbytes <= max_bytes for p in parameters
        ]

    def is_packed_early(self, index: int) -> bool:
        return self._is_packed_early[index]

    def pack_gradient_early(self, index: int) -> None:
        """Copies a gradient in while it is in the CPU cache, and frees its memory for the next."""
        if self.buffer is self._shared_buffer:
            parameter, view = self.parameters[index], self.buffer.views[index]
            gradient = parameter.grad
            if gradient is not view.tensor and is_packable(gradient) and not view.is_referenced():
                parameter.grad = view.tensor.copy_(gradient)

    def pack_gradients(self, divisor: int, are_accumulated: bool) -> None:
        gradients = [parameter.grad for parameter in self.parameters]
        indices = self._select_buffer(gradients)
        self.operand, self.flags = self.buffer.operand, self.buffer.flags
        self.flags.copy_(self._all_dense_flags)
        copies = []
        for index in indices:
            gradient, view = gradients[index], self.buffer.views[index].tensor
            if is_packable(gradient):
                copies.append((self.parameters[index], view, gradient))
            else:
                self._flag_missing_gradient(index, gradient)
                view.zero_()
        if copies:
            _, targets, sources = zip(*copies, strict=True)
            copy_tensors(targets, sources)
        if self._holds_gradients():
            for parameter, view, _ in copies:
                parameter.grad = view
        if divisor > 1:
            self.buffer.gradients /= divisor

    def unpack_gradients(self, divisor: int, allows_sparse: bool) -> bool:
        self._may_overflow = self._is_compressed and not math.isfinite(self.buffer.gradients.sum())
        return super().unpack_gradients(divisor, allows_sparse)

    def _read_mean(self, index: int, divisor: int) -> Tensor:
        parameter, mean = self.parameters[index], self.buffer.views[index].tensor
        if self._holds_gradients():
            return mean
        if (local := parameter.grad) is None or local.is_sparse:
            local = torch.zeros_like(parameter)
        # This sum cannot overflow, so all ranks find the same gradients to send again.
        if self._may_overflow and not mean.sum(dtype=torch.float64).isfinite():
            mean = allreduce(local / divisor, "mean", group=self._group)
        return local.copy_(mean)

    def _select_buffer(self, gradients: list[Tensor | None]) -> Sequence[int]:
        """Sets `buffer`, and returns the indices of the `gradients` that are not in it yet."""
        views = self._shared_buffer.views
        indices = [
            index
            for index, view in enumerate(views)
            if gradients[index] is not view.tensor or not view.is_intact()
        ]
        if self._is_compressed or not any(views[index].is_referenced() for index in indices):
            self.buffer = self._shared_buffer
            return indices
        self.buffer = self._private_buffer
        return range(len(views))

    @cached_property
    def _private_buffer(self) -> _FlatBuffer:
        return _FlatBuffer(torch.empty_like(self._shared_buffer.tensor), self.parameters)

    def _holds_gradients(self) -> bool:
        return not self._is_compressed and self.buffer is self._shared_buffer
