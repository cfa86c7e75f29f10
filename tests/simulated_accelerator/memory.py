"""Device memory: host memory under an unmapped address, relabelled through DLPack capsules."""

import ctypes
import weakref

import torch
from torch._C import _from_dlpack, _to_dlpack

DEVICE_TYPE_ID = int(torch._C._autograd.DeviceType.PrivateUse1)
_DLPACK_CPU, DLPACK_EXTENSION = 1, 12
_ADDRESS_OFFSET = 1 << 54
"""Beyond user space, and below the top byte, which AArch64 ignores."""


class _DLTensorHeader(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_index", ctypes.c_int32),
    )


_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_untrack_object = ctypes.PYFUNCTYPE(None, ctypes.py_object)(
    ("PyObject_GC_UnTrack", ctypes.pythonapi)
)


def _relabel_tensor(tensor, device_type, device_index, address_offset):
    """Returns a tensor on another device that shares the memory of `tensor` and keeps it alive."""
    capsule = _to_dlpack(tensor)
    header = _DLTensorHeader.from_address(_get_capsule_pointer(capsule, b"dltensor"))
    header.device_type, header.device_index = device_type, device_index
    if header.data:
        header.data += address_offset
    result = _from_dlpack(capsule)
    if tensor.is_conj() or tensor.is_neg():
        torch._C._set_conj(result, tensor.is_conj())
        torch._C._set_neg(result, tensor.is_neg())
    return result


def create_host_alias(tensor):
    """Returns a CPU tensor on the memory of a sim tensor. It is resizable only if it is empty."""
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    if tensor.const_data_ptr() < _ADDRESS_OFFSET:
        raise RuntimeError(
            "sim error: illegal memory access; the tensor's storage is not allocated"
        )
    return _relabel_tensor(tensor, _DLPACK_CPU, 0, -_ADDRESS_OFFSET)


class MemoryPool:
    """Accounts for the live storages of one device."""

    def __init__(self, index):
        self.limit = 16 << 30
        self.peak_bytes = 0
        self._index = index
        self._sizes = {}

    def get_allocated_bytes(self):
        return sum(self._sizes.values())  # a KeyboardInterrupt could corrupt a running total

    def adopt_tensor(self, host_tensor):
        """Returns a sim tensor that owns the memory of a new CPU tensor."""
        _untrack_object(host_tensor)  # or a search of the heap would find the device's memory
        storage = host_tensor.untyped_storage()
        size = storage.nbytes()
        total = self.get_allocated_bytes() + size
        if size and total > self.limit:
            raise torch.OutOfMemoryError(
                f"sim out of memory. Tried to allocate {size} bytes on sim:{self._index}; "
                f"allocated={total - size}, limit={self.limit}"
            )
        # A callback written in Python would swallow a KeyboardInterrupt.
        self._sizes[weakref.ref(storage, self._sizes.pop)] = size
        self.peak_bytes = max(self.peak_bytes, total)
        return _relabel_tensor(host_tensor, DLPACK_EXTENSION, self._index, _ADDRESS_OFFSET)
