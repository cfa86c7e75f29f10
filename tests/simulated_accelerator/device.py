"""`torch.sim`: what `torch.cuda` and `torch.xpu` have in common, and `set_memory_limit`."""

import contextlib
import itertools
import os
import socket
import threading
import time
import uuid
from types import SimpleNamespace

import torch

from . import DEVICE_COUNT_VARIABLE
from .memory import DEVICE_TYPE_ID, MemoryPool

_NativeStream = torch.Stream
_AUTOGRAD_THREAD_PREFIX = "pt_autograd_"

_pools = [MemoryPool(index) for index in range(int(os.environ.get(DEVICE_COUNT_VARIABLE, 4)))]
_rng_states = [(0, 0)] * len(_pools)
"""Each device's seed and offset. DTensor relies on this layout, which is CUDA's."""
_stream_ids = itertools.count(1)
_queued_calls = []
_is_initialized = False


class _ThreadState(threading.local):
    def __init__(self):
        self.streams = {}
        # Autograd selects its threads' devices through the C++ guard, which ignores that.
        _, prefix, index = torch._C._get_thread_name().partition(_AUTOGRAD_THREAD_PREFIX)
        self.select_device(int(index) if prefix else 0)

    def select_device(self, index):
        self.index = index
        self.packed_device = DEVICE_TYPE_ID | index << 8  # the bytes of a `c10::Device`


_thread_state = _ThreadState()


def _resolve_index(device=None):
    if isinstance(device, str | torch.device):
        if (device := torch.device(device)).type != "sim":
            raise ValueError(f"expected a sim device, got {device}")
        device = device.index
    index = _thread_state.index if device is None else device
    if not 0 <= index < len(_pools):
        raise RuntimeError(f"sim error: invalid device ordinal {index}; device_count={len(_pools)}")
    return index


def _lazy_init():
    global _is_initialized
    _is_initialized = True
    while _queued_calls:
        _queued_calls.pop(0)()


def _lazy_call(function, **_):
    if _is_initialized:
        function()
    else:
        _queued_calls.append(function)


def _is_in_bad_fork():
    return False


init = _lazy_init


def is_initialized():
    return _is_initialized


def is_available():
    return bool(_pools)


def device_count():
    return len(_pools)


def current_device():
    _lazy_init()
    return _thread_state.index


def set_device(device):
    _exchange_device(device)


def _exchange_device(device):
    previous_index = current_device()
    if not (isinstance(device, int) and device < 0):
        _thread_state.select_device(_resolve_index(device))
    return previous_index


@contextlib.contextmanager
def device(device):
    previous_index = _exchange_device(device)
    try:
        yield
    finally:
        set_device(previous_index)


def get_device_name(device=None):
    return get_device_properties(device).name


def get_device_properties(device=None):
    _lazy_init()
    index = _resolve_index(device)
    return SimpleNamespace(
        name="Simulated accelerator",
        uuid=uuid.uuid5(uuid.NAMESPACE_DNS, f"{index}.{socket.gethostname()}"),
        total_memory=_pools[index].limit,
    )


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def is_bf16_supported(including_emulation=True):
    return True


def manual_seed(seed):
    _rng_states[_resolve_index()] = seed % 2**63, 0


def manual_seed_all(seed):
    _rng_states[:] = [(seed % 2**63, 0)] * len(_pools)


def initial_seed():
    return _rng_states[current_device()][0]


def get_rng_state(device="sim"):
    _lazy_init()
    return torch.tensor(_rng_states[_resolve_index(device)], device="cpu").view(torch.uint8)


def set_rng_state(new_state, device="sim"):
    _rng_states[_resolve_index(device)] = tuple(new_state.view(torch.int64).tolist())


def _create_generator(index):
    """Returns a CPU generator for one kernel, and advances the device's offset."""
    seed, offset = _rng_states[index]
    _rng_states[index] = seed, offset + 4
    return torch.Generator().manual_seed(hash((seed, offset)))


class _StreamType(type):
    """Lets `Stream` replace `torch.Stream`, whose C++ constructor always selects sim:0."""

    def __instancecheck__(cls, instance):
        return isinstance(instance, _NativeStream)

    def __subclasscheck__(cls, subclass):
        return issubclass(subclass, _NativeStream)


class Stream(_NativeStream, metaclass=_StreamType):
    def __new__(cls, device=None, priority=0, *, stream_id=None, **fields):
        if fields:
            return super().__new__(cls, stream_id=stream_id, **fields)
        if isinstance(device, str | torch.device) and torch.device(device).type != "sim":
            return _NativeStream(device, priority=priority)
        _lazy_init()
        return super().__new__(
            cls,
            stream_id=next(_stream_ids) if stream_id is None else stream_id,
            device_index=_resolve_index(device),
            device_type=DEVICE_TYPE_ID,
        )

    def __enter__(self):
        context = stream(self)
        vars(self).setdefault("contexts", []).append(context)
        context.__enter__()
        return self

    def __exit__(self, *_):
        self.contexts.pop().__exit__(None, None, None)


class Event(torch.Event):
    def record(self, stream=None):
        self._time = time.perf_counter()
        super().record(stream or current_stream())

    def elapsed_time(self, end_event):
        return (end_event._time - self._time) * 1000


def default_stream(device=None):
    return Stream(device, stream_id=0)


def current_stream(device=None):
    return _thread_state.streams.get(_resolve_index(device)) or default_stream(device)


def set_stream(stream):
    set_device(stream.device_index)
    _thread_state.streams[stream.device_index] = stream


@contextlib.contextmanager
def stream(stream):
    with device(stream and stream.device_index):
        previous_stream = current_stream()
        set_stream(stream or previous_stream)
        try:
            yield
        finally:
            set_stream(previous_stream)


def synchronize(device=None):
    _lazy_init()
    _resolve_index(device)


def set_memory_limit(byte_count, device=None):
    """Makes an allocation fail if the device's live storages would then exceed `byte_count`."""
    _pools[_resolve_index(device)].limit = byte_count


def memory_allocated(device=None):
    return _pools[_resolve_index(device)].get_allocated_bytes()


def max_memory_allocated(device=None):
    return _pools[_resolve_index(device)].peak_bytes


def reset_peak_memory_stats(device=None):
    _pools[_resolve_index(device)].peak_bytes = memory_allocated(device)


def mem_get_info(device=None):
    limit = get_device_properties(device).total_memory
    return limit - memory_allocated(device), limit


def memory_stats(device=None):
    usage = {"current": memory_allocated(device), "peak": max_memory_allocated(device)}
    kinds = "allocated_bytes", "reserved_bytes"
    return {f"{kind}.all.{name}": value for kind in kinds for name, value in usage.items()}


def empty_cache():
    """Nothing is cached: a storage's memory is released with it."""


memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated
