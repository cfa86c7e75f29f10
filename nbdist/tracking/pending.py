"""Points whose values are still being copied from a GPU, and the points logged after them.

A value is copied to pinned memory in stream order, followed by a flag. Any thread can therefore see
that it has arrived without a driver call, which would invalidate a graph capture in progress.
"""

import functools
import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

lazy import torch

from nbdist.system.accelerator import is_on_device

_SLOTS_PER_ALLOCATION = 256

pending_points: deque[tuple[dict[str, Any], Callable[[dict[str, float]], None]]] = deque()
"""For each `log` call, its values by name and the function that records them."""
_free_slots: list[_PinnedSlot] = []
_flush_lock = threading.RLock()


class _PinnedSlot:
    """Two float64 in pinned memory: a value, and a flag that says that the value has arrived."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.value, self.flag = tensor
        self.array = tensor.numpy()


class DeviceScalar:
    """An asynchronous read of a GPU scalar, as it is at this point of the current stream."""

    def __init__(self, tensor: torch.Tensor) -> None:
        with torch.inference_mode(False):  # these tensors are reused outside inference mode
            if not _free_slots:
                slots = torch.zeros(_SLOTS_PER_ALLOCATION, 2, dtype=torch.double, device="cpu")
                _free_slots.extend(map(_PinnedSlot, slots.pin_memory()))
            device_flag = _get_device_flag(tensor.device)
        self._slot = _free_slots.pop()
        self._stream = torch.accelerator.current_stream(tensor.device)
        self._slot.value.copy_(tensor.detach().reshape(()).double(), non_blocking=True)
        self._slot.flag.copy_(device_flag, non_blocking=True)

    def is_ready(self, wait: bool) -> bool:
        if wait and not self._slot.array[1]:
            with suppress(RuntimeError):  # the GPU has failed, and the user's next call reports it
                self._stream.synchronize()
        return bool(self._slot.array[1])

    def pop_value(self) -> float:
        value = float(self._slot.array[0])
        self._slot.array[1] = 0
        _free_slots.append(self._slot)
        return value


def is_device_scalar(value: Any) -> bool:
    """False for a subclass such as DTensor, whose value only its own `item` can compute."""
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and is_on_device(value)
        and value.layout is torch.strided
        and value.numel() == 1
        and not value.is_complex()
    )


@functools.cache
def _get_device_flag(device: torch.device) -> torch.Tensor:
    """A constant 1, created on its own stream so that the current stream is not awaited."""
    with torch.Stream(device) as stream:
        flag = torch.ones((), dtype=torch.double, device=device)
    stream.synchronize()
    return flag


def flush_pending_points(wait: bool) -> None:
    """Records, in order, the points whose values have arrived. With `wait`, that is all of them."""
    if not pending_points or not _flush_lock.acquire(blocking=wait):
        return
    try:
        while pending_points:
            values, record_points = pending_points[0]
            scalars = {name: value for name, value in values.items() if type(value) is DeviceScalar}
            is_ready = all(scalar.is_ready(wait) for scalar in scalars.values())
            if not (is_ready or wait):
                return
            try:
                if is_ready:
                    record_points(values | {name: s.pop_value() for name, s in scalars.items()})
            finally:  # only after recording, or a later point could overtake this one
                pending_points.popleft()
    finally:
        _flush_lock.release()


os.register_at_fork(after_in_child=pending_points.clear)
