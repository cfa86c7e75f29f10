"""Records of torch's objects. A storage is copied only when a trial writes to it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

import torch
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from nbdist.compat import torch_copy_on_write as copy_on_write
from nbdist.compat.torch import get_tensor_version
from nbdist.errors import NbdistError
from nbdist.torch.optimizer import DistributedOptimizer

from .arrays import MAX_COPY_BYTES, ArrayProtector
from .records import CallbackRecord, Record


class TensorRecord(Record):
    """Which memory a tensor views, and its state in autograd."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        self._data = tensor.data if has_storage(tensor) or is_lazy(tensor) else None
        self._sparse_copy = tensor.detach().clone() if "sparse" in str(tensor.layout) else None
        self._version = _get_version(tensor)
        self._is_leaf = tensor.is_leaf
        self._requires_grad = tensor.requires_grad
        self._gradient = tensor.grad if tensor.is_leaf else None
        self._hooks = {name: getattr(tensor, name) for name in copy_on_write.HOOK_ATTRIBUTES}

    def iterate_children(self) -> Iterator[Any]:
        yield self._gradient
        yield from self._hooks.values()

    def restore_state(self) -> bool:
        tensor, data, is_changed = self._tensor, self._data, False
        if data is not None and not _is_same_view(tensor, data):
            tensor.data, is_changed = data, True
        if self._sparse_copy is not None and _get_version(tensor) != self._version:
            with torch.no_grad():
                tensor.resize_as_sparse_(self._sparse_copy).copy_(self._sparse_copy)
            self._version, is_changed = _get_version(tensor), True
        if not self._is_leaf:
            return is_changed
        if not tensor.is_leaf:
            tensor.detach_()
            is_changed = True
        if tensor.requires_grad != self._requires_grad:
            tensor.requires_grad, is_changed = self._requires_grad, True
        if tensor.grad is not self._gradient:
            tensor.grad, is_changed = self._gradient, True
        for name, hooks in self._hooks.items():
            if hooks is None and (new_hooks := getattr(tensor, name)):
                new_hooks.clear()
                is_changed = True
        return is_changed


class StorageRecord(Record):
    """The bytes of one storage."""

    def __init__(self, tensor: torch.Tensor, arrays: ArrayProtector) -> None:
        self._arrays = arrays
        self._storage = tensor.untyped_storage()
        self._bytes = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(self._storage)
        self._lazy_clone: torch.Tensor | None = None
        self._backup: Record | None = None
        self.is_slow = not self._storage.resizable() and self._bytes.nbytes > MAX_COPY_BYTES

    def protect_state(self) -> None:
        if self._backup is not None or self._lazy_clone is not None:
            return
        if self._storage.resizable():  # otherwise NumPy may share the memory
            with suppress(RuntimeError):  # it is shared with another process, or pinned
                self._lazy_clone = copy_on_write.clone_lazily(self._bytes)
                return
        if self._bytes.is_cpu:
            self._backup = self._arrays.create_backup(self._bytes.numpy())
        else:
            self._backup = CallbackRecord(restore=partial(self._bytes.copy_, self._bytes.clone()))

    def restore_state(self) -> bool | None:
        if self._backup is not None:
            return self._backup.restore_state()
        if self._lazy_clone is None or copy_on_write.is_copy_on_write(self._bytes):
            return False
        original, self._lazy_clone = self._lazy_clone, None
        # A new NumPy view, or a mapping of shared memory, may outlive the trial.
        if not self._storage.resizable() or (self._bytes.is_cpu and self._storage.is_shared()):
            self._bytes.copy_(original)
        else:
            if self._storage.nbytes() != original.nbytes:
                self._storage.resize_(original.nbytes)
            copy_on_write.swap_memory(self._bytes, original)
        return True


def _get_version(tensor: torch.Tensor) -> int:
    return 0 if is_lazy(tensor) or tensor.is_inference() else get_tensor_version(tensor)


def _is_same_view(first: torch.Tensor, second: torch.Tensor) -> bool:
    if type(first) is not torch.Tensor:  # a subclass may intercept these calls
        first = first.data
    return first.dtype == second.dtype and first.device == second.device and first.is_set_to(second)


def has_storage(tensor: torch.Tensor) -> bool:
    """False for a subclass that wraps other tensors, as DTensor does."""
    return (
        tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_nested or is_lazy(tensor))
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def create_usage_guard(value: Any, variable: str) -> Record | None:
    """Makes an object that communicates with the notebook's ranks raise if a trial uses it.

    The record of the object's attributes removes the guard.
    """

    def raise_error(*_: object, **__: object) -> NoReturn:
        raise NbdistError(
            f"the trial uses a {type(value).__name__} in {variable!r}, which was created outside "
            "the sweep and communicates with ranks outside the trial. Create it inside the trial."
        )

    install_guard: Callable[[], object]
    if issubclass(type(value), DistributedOptimizer):
        guards = dict.fromkeys(("step", "zero_grad", "synchronize"), raise_error)
        install_guard = partial(vars(value).update, guards)
    elif issubclass(type(value), DistributedDataParallel | FSDPModule):
        install_guard = partial(value.register_forward_pre_hook, raise_error, prepend=True)
    else:
        return None
    return CallbackRecord(protect=install_guard)
