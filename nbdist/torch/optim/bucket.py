"""`Bucket`: gradients that one allreduce averages, with flags for those that a rank lacks."""

from abc import ABC, abstractmethod
from typing import TypeGuard

from torch import Tensor

from nbdist.collectives.group import Group
from nbdist.collectives.operands import Operand

from ..sparse import average_sparse_gradient


class Bucket(ABC):
    """The gradients of `parameters`, followed by two flags for each parameter.

    The flags say whether any rank had a dense gradient, and whether any had a sparse one. A last
    flag says whether any rank called `set_signal`.
    """

    operand: Operand
    """What `pack_gradients` last prepared, for an in-place allreduce."""
    flags: Tensor

    def __init__(self, parameters: list[Tensor], group: Group, flags: Tensor) -> None:
        self.parameters, self.flags, self._group = parameters, flags, group
        self._all_dense_flags = flags.new_tensor([1, 0] * len(parameters) + [0])

    def pack_gradient_early(self, index: int) -> None:  # noqa: B027
        """Called when a gradient has been accumulated, if `is_packed_early(index)`."""

    def is_packed_early(self, index: int) -> bool:
        return False

    @abstractmethod
    def pack_gradients(self, divisor: int, are_accumulated: bool) -> None:
        """Sets `operand` to the gradients, divided by `divisor`. A missing one counts as 0.

        Unless autograd has just accumulated them, they may be the user's own tensors.
        """

    def set_signal(self) -> None:
        """Sends one bit to all ranks with the packed gradients, which saves a collective."""
        self.flags[-1] = 1

    def unpack_gradients(self, divisor: int, allows_sparse: bool) -> bool:
        """Sets each `.grad` from the reduced operand, and averages sparse gradients separately.

        A gradient that no rank had stays None, so that weight decay skips its parameter.

        Returns:
            Whether any rank called `set_signal`.
        """
        if self._holds_gradients() and self.flags.equal(self._all_dense_flags):
            return False
        *values, signal = self.flags.tolist()
        flags = list(zip(values[::2], values[1::2], strict=True))
        if not allows_sparse and any(has_sparse for _, has_sparse in flags):
            raise ValueError('sparse gradients require algorithm="gradient_allreduce"')
        for index, (has_dense, has_sparse) in enumerate(flags):
            parameter = self.parameters[index]
            local = parameter.grad
            local_sparse = local / divisor if local is not None and local.is_sparse else None
            mean = self._read_mean(index, divisor) if has_dense else None
            if has_sparse:
                sparse_mean = average_sparse_gradient(local_sparse, parameter, self._group)
                mean = (
                    sparse_mean if mean is None or sparse_mean is None else mean.add_(sparse_mean)
                )
            parameter.grad = mean
        return bool(signal)

    @abstractmethod
    def _holds_gradients(self) -> bool:
        """Whether each of this rank's dense `.grad` tensors is part of `operand`."""

    @abstractmethod
    def _read_mean(self, index: int, divisor: int) -> Tensor:
        """Returns the tensor that becomes a parameter's dense `.grad`."""

    def _flag_missing_gradient(self, index: int, gradient: Tensor | None) -> None:
        """For a `gradient` that is not `is_packable`."""
        if gradient is not None and gradient.requires_grad:
            raise TypeError(
                "DistributedOptimizer cannot average the gradients of "
                "backward(create_graph=True). Use torch.autograd.grad for higher derivatives."
            )
        self.flags[2 * index], self.flags[2 * index + 1] = 0, gradient is not None


def is_packable(gradient: Tensor | None) -> TypeGuard[Tensor]:
    return not (gradient is None or gradient.is_sparse or gradient.requires_grad)
