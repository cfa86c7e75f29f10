"""The bucket whose gradients are averaged where autograd has put them: on a GPU, or on one host."""

import weakref
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from nbdist.collectives.group import Group
from nbdist.collectives.operands import Operand, unwrap_tensor
from nbdist.compat.torch import count_storage_uses, is_tensor_view
from nbdist.core import view_tensors
from nbdist.system import accelerator

from .bucket import Bucket, is_packable

_requires_grad = attrgetter("requires_grad")


class InPlaceBucket(Bucket):
    """Holds no memory of its own, and in the usual case runs no Python code for each gradient."""

    def __init__(self, parameters: list[Tensor], group: Group) -> None:
        flags = torch.zeros(2 * len(parameters) + 1, dtype=torch.float32, device="cpu")
        super().__init__(parameters, group, flags)
        self.operand = Operand([], inplace=True)
        self._view_gradients: Callable[[list[Any]], list[Any] | None] = view_tensors
        if parameters and not parameters[0].is_cpu:
            accelerator.run_backward_on_calling_thread()
            self._view_gradients = _select_plain_tensors
            self.operand.device = parameters[0].device if group.size > 1 else None
        self._flag_array = flags.numpy()
        self._gradients: list[Any] = []
        self._previous_gradients: list[weakref.ref[Tensor]] = []

    def pack_gradients(self, divisor: int, are_accumulated: bool) -> None:
        gradients: list[Any] = [parameter.grad for parameter in self.parameters]
        self.flags.copy_(self._all_dense_flags)
        arrays = self._view_gradients(gradients)
        if arrays is None or any(map(_requires_grad, gradients)):
            for index, gradient in enumerate(gradients):
                if not is_packable(gradient):
                    self._flag_missing_gradient(index, gradient)
                    parameter = self.parameters[index]
                    gradients[index] = torch.zeros_like(parameter, dtype=parameter.grad_dtype)
            arrays = self._view_gradients(gradients)
        # Autograd may give two parameters the same memory, though not on every rank.
        must_copy_all = arrays is None or divisor > 1 or not are_accumulated
        if indices := range(len(gradients)) if must_copy_all else self._find_aliases(gradients):
            for index in indices:
                parameter = self.parameters[index]
                gradient = gradients[index]
                if gradient is parameter.grad and gradient is not None:
                    copy = torch.empty_like(parameter, dtype=gradient.dtype)
                    gradients[index] = parameter.grad = torch.div(gradient, divisor, out=copy)
            arrays = [unwrap_tensor(gradient, inplace=True) for gradient in gradients]
        self._gradients = gradients
        self._previous_gradients = list(map(weakref.ref, gradients))
        shared_arrays = arrays if arrays and self._group.size > 1 else []
        self.operand.arrays = [*shared_arrays, self._flag_array]

    def unpack_gradients(self, divisor: int, allows_sparse: bool) -> bool:
        try:
            return super().unpack_gradients(divisor, allows_sparse)
        finally:  # so that `zero_grad` frees the gradients
            self._gradients = self.operand.arrays = []

    def _holds_gradients(self) -> bool:
        return True

    def _read_mean(self, index: int, divisor: int) -> Tensor:
        mean: Tensor = self._gradients[index]
        return mean

    def _find_aliases(self, gradients: list[Tensor]) -> list[int]:
        """Returns the indices of the gradients for which autograd has reused a tensor's memory.

        That may be an argument of `backward`, or an input's gradient. Autograd detaches those, so
        a view has been assigned, as of a flat buffer, and is meant to change in place. So is the
        previous pass's gradient, to which autograd has added.
        """
        previous = self._previous_gradients
        return [
            index
            for index, use_count in enumerate(count_storage_uses(gradients))
            if use_count > 1
            and not is_tensor_view(gradients[index])
            and not (previous and previous[index]() is gradients[index])
        ]


def _select_plain_tensors(gradients: list[Any]) -> list[Any] | None:
    """The counterpart of `view_tensors` for a GPU, whose transport takes the tensors themselves."""
    is_plain = all(type(g) is Tensor and g.layout is torch.strided for g in gradients)
    return gradients if is_plain else None
