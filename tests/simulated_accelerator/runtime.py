"""Registers the device, and supplies what torch's Python backend lacks.

That backend has one device, no pinned memory and no allocator, and Python cannot override those
parts. They are replaced in the virtual tables of its C++ objects, and in torch's Python names.
"""

import ctypes
import functools
import itertools
import re
from pathlib import Path

import cffi
import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from . import device
from .memory import DEVICE_TYPE_ID, DLPACK_EXTENSION

_TORCH_DIRECTORY = Path(torch.__file__).parent
_META_TYPE_ID = int(torch._C._autograd.DeviceType.Meta)
_RTTI_SLOT_COUNT, _MAX_SLOT_COUNT = 2, 48
_STORAGE_WORD_COUNT = 10
"""This prefix of a `StorageImpl` includes its allocator's address."""

_ffi = cffi.FFI()  # unlike ctypes, its callbacks can return a struct
_ffi.cdef("typedef struct { int64_t device, id; } Stream;")


class _VirtualTable:
    """Gives the C++ object at `address` its own table, indexed by the names in `header`."""

    def __init__(self, address, header):
        source = (_TORCH_DIRECTORY / "include" / header).read_text()
        self._names = []
        for name in re.findall(r"^  virtual [^(]*?(~?\w+)\(", source, re.MULTILINE):
            self._names += [name, name] if name.startswith("~") else [name]
        pointer = ctypes.c_void_p.from_address(address)
        offset = _RTTI_SLOT_COUNT * ctypes.sizeof(pointer)
        table_type = ctypes.c_void_p * _MAX_SLOT_COUNT
        self._slots = table_type.from_buffer_copy(table_type.from_address(pointer.value - offset))
        pointer.value = ctypes.addressof(_leak_object(self._slots)) + offset

    def __getitem__(self, name):
        return self._slots[_RTTI_SLOT_COUNT + self._names.index(name)]

    def __setitem__(self, name, address):
        self._slots[_RTTI_SLOT_COUNT + self._names.index(name)] = address


def _leak_object(value):
    """C++ may use `value` after the interpreter has cleared its modules."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def _create_callback(result_type, function):
    """Returns the address of a C function that ignores its arguments.

    `function` must have no bytecode. A signal handler could otherwise raise KeyboardInterrupt in a
    `noexcept` caller, which terminates the process, as it does with torch's own Python guard.
    """
    callback = _leak_object(_ffi.callback(f"{result_type}(void)", function))
    return int(_ffi.cast("uintptr_t", callback))


def _create_constant_callback(result_type, value):
    return _create_callback(result_type, itertools.repeat(value).__next__)


def _patch_device_guard(library):
    """C++ can read the current device but not change it, and knows one stream, on sim:0."""
    guards = (ctypes.c_void_p * (DEVICE_TYPE_ID + 1)).in_dll(
        library, "_ZN3c104impl26device_guard_impl_registryE"
    )
    guard, meta_guard = (
        _VirtualTable(guards[type_id], "c10/core/impl/DeviceGuardImplInterface.h")
        for type_id in (DEVICE_TYPE_ID, _META_TYPE_ID)
    )
    guard["type"] = _create_constant_callback("int", DEVICE_TYPE_ID)
    guard["deviceCount"] = _create_constant_callback("int", device.device_count())
    guard["getDevice"] = guard["exchangeDevice"] = _create_callback(
        "int", functools.partial(getattr, device._thread_state, "packed_device")
    )
    guard["getStream"] = guard["getNewStream"] = _create_constant_callback(
        "Stream", (DEVICE_TYPE_ID, 0)
    )
    # Destructors call this one while a Python exception is pending, so it must not enter Python.
    guard["exchangeStream"] = meta_guard["exchangeStream"]
    guard["synchronizeEvent"] = guard["synchronizeDevice"] = guard["synchronizeStream"]  # a no-op


def _patch_hooks(library):
    """Pinned memory is memory from a second instance of the CPU's stateless allocator."""
    get_address = ctypes.CFUNCTYPE(ctypes.c_void_p)
    cpu_allocator = get_address(("_ZN3c1022GetDefaultCPUAllocatorEv", library))()
    table_pointer = ctypes.c_void_p(ctypes.c_void_p.from_address(cpu_allocator).value)
    pinned_allocator = ctypes.addressof(_leak_object(table_pointer))

    def is_pinned(tensor, location=None):
        words_type = ctypes.c_void_p * _STORAGE_WORD_COUNT
        return pinned_allocator in words_type.from_address(tensor.untyped_storage()._cdata)

    _leak_object(torch.library.Library("aten", "IMPL")).impl("is_pinned", is_pinned, "CPU")
    address = get_address(("_ZN2at6detail19getPrivateUse1HooksEv", library))()
    hooks = _VirtualTable(address, "ATen/detail/AcceleratorHooksInterface.h")
    hooks["getPinnedMemoryAllocator"] = _create_constant_callback("uintptr_t", pinned_allocator)
    is_available = _create_constant_callback("int", device.is_available())
    hooks["isAvailable"] = hooks["hasPrimaryContext"] = is_available


def _patch_accelerator_functions():
    for name, function in {
        "getDeviceIndex": device.current_device,
        "setDeviceIndex": device.set_device,
        "exchangeDevice": device._exchange_device,
        "maybeExchangeDevice": device._exchange_device,
        "getStream": device.current_stream,
        "setStream": device.set_stream,
        "synchronizeDevice": device.synchronize,
        "isAllocatorInitialized": device.is_initialized,
        "emptyCache": device.empty_cache,
        "emptyHostCache": device.empty_cache,
        "getDeviceStats": device.memory_stats,
        "resetPeakStats": device.reset_peak_memory_stats,
        "getMemoryInfo": device.mem_get_info,
    }.items():
        setattr(torch._C, f"_accelerator_{name}", function)
    torch.Stream = device.Stream


def _allocate_storage(size, location):
    return torch.empty(size, dtype=torch.uint8, device=location).untyped_storage()


def _create_storage(cls, *args, **kwargs):
    location = kwargs.get("device")
    if location is None or torch.device(location).type != "sim":
        return torch._C.StorageBase.__new__(cls, *args, **kwargs)
    return _allocate_storage(args[0] if args else 0, location)


def _resize_storage(storage, size):
    if storage.device.type != "sim":
        return torch._C.StorageBase.resize_(storage, size)
    replacement = _allocate_storage(size, storage.device)
    if common_size := min(size, storage.nbytes()):
        replacement[:common_size].copy_(storage[:common_size])
    storage._swap_data_ptr_(_allocate_storage(0, storage.device))  # one side must be empty
    storage._swap_data_ptr_(replacement)
    return storage


def register_device():
    _setup_privateuseone_for_python_backend("sim", device)
    library = ctypes.CDLL(str(_TORCH_DIRECTORY / "lib/libtorch_cpu.so"))
    _patch_device_guard(library)
    _patch_hooks(library)
    _patch_accelerator_functions()
    torch.UntypedStorage.__new__ = staticmethod(_create_storage)
    torch.UntypedStorage.new = lambda storage: torch.UntypedStorage(device=storage.device)
    torch.UntypedStorage.resize_ = _resize_storage
    get_dlpack_device = torch.Tensor.__dlpack_device__  # it fails on a renamed PrivateUse1
    torch.Tensor.__dlpack_device__ = lambda tensor: (
        (DLPACK_EXTENSION, tensor.get_device()) if tensor.is_sim else get_dlpack_device(tensor)
    )
