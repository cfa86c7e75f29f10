"""Creates a `SlotBackend` on memory that several processes' GPUs can address: IPC, or pinned."""

import ctypes
import functools
import mmap
import weakref
from collections import defaultdict
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .group_interface import DeviceGroup
from .slots import SlotBackend

IPC_SLOT_BYTES = 64 << 20
PINNED_SLOT_BYTES = 8 << 20
_CALL_NAME = "the sharing of GPU memory"
_CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS = _CU_MEMHOSTREGISTER_PORTABLE = 1


class _IpcHandle(ctypes.Structure):
    """CUipcMemHandle."""

    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


class _ExportedSlot(NamedTuple):
    """GPU memory of this process, and the handle by which peers open it."""

    tensor: Tensor
    handle: bytes


# CUDA forbids freeing what a peer still has open, so a slot is kept for the next group instead.
_free_slots: defaultdict[torch.device, list[_ExportedSlot]] = defaultdict(list)


def create_ipc_backend(group: DeviceGroup, device: torch.device) -> SlotBackend:
    """A collective of ranks on one GPU. Where the driver refuses IPC, they use pinned memory."""
    free_slots = _free_slots[device]
    exported = free_slots.pop() if free_slots else _export_slot(device)
    handles = group.exchange_objects(exported and exported.handle, _CALL_NAME)
    slots = [
        exported and exported.tensor
        if peer == group.rank
        else handle and _open_slot(handle, device)
        for peer, handle in enumerate(handles)
    ]
    opened = [slot for slot in slots if isinstance(slot, Tensor)]
    is_shared = all(group.exchange_objects(len(opened) == group.size, _CALL_NAME))
    backend = SlotBackend(opened, group.rank) if is_shared else create_pinned_backend(group, device)
    if exported:
        weakref.finalize(backend, free_slots.append, exported)
    return backend


def create_pinned_backend(group: DeviceGroup, device: torch.device) -> SlotBackend:
    """A collective of ranks on one host."""
    nbytes = group.size * PINNED_SLOT_BYTES
    with group.open_shared_file(nbytes, _CALL_NAME) as fd:
        memory = torch.frombuffer(mmap.mmap(fd, nbytes), dtype=torch.uint8)
    backend = SlotBackend(memory.chunk(group.size), group.rank)
    arguments = _get_pointer(memory), ctypes.c_size_t(nbytes), _CU_MEMHOSTREGISTER_PORTABLE
    if _call_driver(device, "cuMemHostRegister_v2", *arguments):
        # The closure keeps the mapping alive until it is unregistered.
        unregister = weakref.finalize(
            backend, lambda: _call_driver(device, "cuMemHostUnregister", _get_pointer(memory))
        )
        unregister.atexit = False
    return backend


def _export_slot(device: torch.device) -> _ExportedSlot | None:
    """Not by torch's sharing, which depends on its allocator and leaves files in /dev/shm."""
    address, handle, nbytes = ctypes.c_uint64(), _IpcHandle(), ctypes.c_size_t(IPC_SLOT_BYTES)
    if not _call_driver(device, "cuMemAlloc_v2", ctypes.byref(address), nbytes):
        return None
    if not _call_driver(device, "cuIpcGetMemHandle", ctypes.byref(handle), address):
        _call_driver(device, "cuMemFree_v2", address)
        return None
    return _ExportedSlot(_wrap_slot(address.value, device), bytes(handle))


@functools.cache
def _open_slot(handle: bytes, device: torch.device) -> Tensor | None:
    address = ctypes.c_uint64()
    arguments = _IpcHandle.from_buffer_copy(handle), _CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
    is_open = _call_driver(device, "cuIpcOpenMemHandle_v2", ctypes.byref(address), *arguments)
    return _wrap_slot(address.value, device) if is_open else None


def _wrap_slot(address: int, device: torch.device) -> Tensor:
    interface = {"shape": (IPC_SLOT_BYTES,), "typestr": "|u1", "data": (address, False)}
    memory = SimpleNamespace(__cuda_array_interface__=interface | {"version": 2})
    return torch.as_tensor(memory, device=device)


def _get_pointer(tensor: Tensor) -> ctypes.c_void_p:
    return ctypes.c_void_p(tensor.data_ptr())


def _call_driver(device: torch.device, function: str, *arguments: Any) -> bool:
    """Returns whether the CUDA driver's `function` succeeded. Other GPUs use plain memory."""
    if not (device.type == "cuda" and torch.version.cuda):  # AMD's have this type too
        return False
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # makes the GPU's context current on this thread
        return not getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments)
