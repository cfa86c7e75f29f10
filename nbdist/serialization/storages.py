"""Pickles torch's storages as out-of-band buffers.

torch's own reduction copies the data three times, and separates tensors that share a storage.
"""

import ctypes
import pickle
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

lazy import torch

from nbdist.compat.torch_storage import create_typed_storage, get_untyped_storage
from nbdist.system.accelerator import is_accelerator

gpu_device_getter: ContextVar[Callable[[], Any] | None] = ContextVar(
    "gpu_device_getter", default=None
)
"""While unpickling, returns the device for storages that were on a GPU. None means the CPU."""


def reduce_storage(storage: Any, storage_buffer_ids: set[int]) -> Any:
    """Reduces a CPU or GPU storage, and adds its buffer's id to `storage_buffer_ids`.

    Returns NotImplemented for any other object of the module `torch.storage`.
    """
    untyped_storage = get_untyped_storage(storage)
    if not isinstance(untyped_storage, torch.UntypedStorage):
        return NotImplemented
    is_on_gpu = is_accelerator(untyped_storage.device)
    if not (is_on_gpu or untyped_storage.device.type == "cpu"):
        return NotImplemented
    if storage is not untyped_storage:
        return create_typed_storage, (untyped_storage, storage.dtype)
    if is_on_gpu:
        return _rebuild_gpu_storage, (storage.cpu(),)
    buffer = pickle.PickleBuffer(_view_as_bytes(storage))
    storage_buffer_ids.add(id(buffer))
    return _rebuild_cpu_storage, (buffer,)


def allocate_storage_buffer(nbytes: int) -> Any:
    """A writable buffer that unpickling turns into a storage without a copy."""
    return _view_as_bytes(torch.UntypedStorage(nbytes))


def _view_as_bytes(storage: Any) -> Any:
    """Uses ctypes, because `numpy()` makes a storage permanently non-resizable."""
    view: Any = (ctypes.c_ubyte * storage.nbytes()).from_address(storage.data_ptr())
    view.storage = storage
    return view


def _rebuild_cpu_storage(buffer: Any) -> Any:
    if not hasattr(buffer, "storage"):  # the data was pickled in-band
        data, buffer = buffer, allocate_storage_buffer(len(buffer))
        memoryview(buffer).cast("B")[:] = data
    # torch also unpickles an untyped storage as uint8, and tensors of its newer dtypes rely on it.
    return create_typed_storage(buffer.storage, torch.uint8)


def _rebuild_gpu_storage(cpu_storage: Any) -> Any:
    if not (get_device := gpu_device_getter.get()):
        return cpu_storage
    gpu_storage = get_untyped_storage(cpu_storage).to(device=get_device())
    return create_typed_storage(gpu_storage, cpu_storage.dtype)
