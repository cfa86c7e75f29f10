"""Batch normalisation over the combined batch of all ranks."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from nbdist.collectives import allreduce
from nbdist.collectives.group import Group
from nbdist.compat.torch import BatchNormBase, disable_dynamo


class SyncBatchNorm(BatchNormBase):
    """Batch norm with the statistics of all ranks' batches, for any number of dimensions.

    In training mode, its forward and backward are collectives. Batch sizes may differ by rank.

    Args:
        *args: The positional arguments of `torch.nn.BatchNorm1d`.
        group: The ranks whose batches are combined. By default, all.
        **options: The keyword arguments of `torch.nn.BatchNorm1d`.

    Example:
        >>> model = nn.Sequential(nn.Conv2d(3, 16, 3), SyncBatchNorm(16))
    """

    def __init__(self, *args: Any, group: Group | None = None, **options: Any) -> None:
        super().__init__(*args, **options)
        self.group = group

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, group: Group | None = None) -> nn.Module:
        """Replaces every batch norm in `module`, keeping its parameters and statistics.

        Args:
            module: A model, which is modified in place, or a single batch norm.
            group: The `group` of the new layers.

        Returns:
            `module`, or its replacement if it is itself a batch norm.

        Example:
            >>> model = SyncBatchNorm.convert_sync_batchnorm(model)
        """
        if not isinstance(module, BatchNormBase):
            # Children before parents, so that each path is still valid when it is used.
            for path, submodule in reversed(list(module.named_modules(remove_duplicate=False))):
                if isinstance(submodule, BatchNormBase):
                    module.set_submodule(path, cls.convert_sync_batchnorm(submodule, group))
            return module
        settings = module.eps, module.momentum, module.affine, module.track_running_stats
        converted = cls(module.num_features, *settings, group=group).train(module.training)
        for name in "weight", "bias", "running_mean", "running_var", "num_batches_tracked":
            setattr(converted, name, getattr(module, name))
        return converted

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2 or input.shape[1] != self.num_features:
            raise ValueError(
                f"input must have shape [N, {self.num_features}, ...], got {list(input.shape)}"
            )

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        self._check_input_dim(input)
        count, mean, variance = _compute_global_moments(input.detach(), self.group)
        if self.track_running_stats:
            self._update_running_stats(mean, variance * count / (count - 1))
        dtype = torch.promote_types(input.dtype, torch.float32)  # also under autocast
        affine = [None if p is None else p.to(dtype) for p in (self.weight, self.bias)]
        output: Tensor = _SyncBatchNormFunction.apply(
            input, *affine, mean.to(dtype), variance.to(dtype), count, self.eps, self.group
        )
        return output

    def _update_running_stats(self, mean: Tensor, variance: Tensor) -> None:
        layer: Any = self  # torch types the buffers as optional
        layer.num_batches_tracked += 1
        momentum = 1 / int(layer.num_batches_tracked) if self.momentum is None else self.momentum
        for running, value in (layer.running_mean, mean), (layer.running_var, variance):
            running.lerp_(value.to(running.dtype), momentum)


@disable_dynamo
def _compute_global_moments(input: Tensor, group: Group | None) -> tuple[float, Tensor, Tensor]:
    """Returns the value count per channel over all ranks, and the mean and variance in float64."""
    local_count = input.numel() // input.shape[1]
    sums = input.new_zeros(2, input.shape[1], dtype=torch.double)
    if local_count:
        promoted = input.to(torch.promote_types(input.dtype, torch.float32))
        mean, variance = (
            moment.double() for moment in torch.batch_norm_update_stats(promoted, None, None, 0)
        )
        sums = local_count * torch.stack([mean, variance + mean.square()])
    total_count, sums = allreduce((local_count, sums), group=group)
    if total_count < 2:
        raise ValueError(
            f"training requires at least 2 values per channel over all ranks, got {total_count}"
        )
    mean, mean_square = sums / total_count
    return total_count, mean, (mean_square - mean.square()).clamp(min=0)


class _SyncBatchNormFunction(torch.autograd.Function):
    """Runs torch's kernels for fixed statistics, and adds the gradient through the statistics."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Any,
        bias: Any,
        mean: Tensor,
        variance: Tensor,
        *settings: Any,
    ) -> Tensor:
        ctx.save_for_backward(input, weight, mean, variance)
        ctx.count, ctx.eps, ctx.group = settings
        return nn.functional.batch_norm(input, mean, variance, weight, bias, eps=ctx.eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, mean, variance = ctx.saved_tensors
        weight = torch.ones_like(mean) if weight is None else weight
        grad_input, grad_weight, grad_bias = None, torch.zeros_like(mean), torch.zeros_like(mean)
        if input.numel():
            output_mask = [ctx.needs_input_grad[0], True, True]
            empty = mean[:0]  # for the saved statistics, which only training mode reads
            grad_input, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward(
                grad_output,
                input,
                weight,
                mean,
                variance,
                empty,
                empty,
                False,
                ctx.eps,
                output_mask,
            )
        if ctx.needs_input_grad[0]:
            inverse_std = (variance + ctx.eps).rsqrt()
            sums = allreduce(torch.stack([grad_weight, grad_bias]), group=ctx.group)
            slope, shift = sums * (-weight * inverse_std / ctx.count)
            correction = nn.functional.batch_norm(input, mean, variance, slope, shift, eps=ctx.eps)
            grad_input = correction if grad_input is None else grad_input.add_(correction)
        gradients = zip((grad_input, grad_weight, grad_bias), ctx.needs_input_grad, strict=False)
        return *(gradient if is_needed else None for gradient, is_needed in gradients), *[None] * 5
