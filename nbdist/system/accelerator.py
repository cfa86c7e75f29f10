"""torch's accelerator, of any vendor: its current device, its streams and its generators.

Only the functions that say so initialize it. Without one, they act on the CPU or do nothing.
"""

import functools
from collections.abc import Callable
from typing import Any

lazy import torch


def get_device_type() -> str:
    """The type that torch was built for, or "". Apple's has no streams or collective library."""
    # A user's own torch.py, or a host's old torch, must import, so that it can be reported.
    device = torch.accelerator.current_accelerator() if hasattr(torch, "accelerator") else None
    return device.type if device and device.type != "mps" else ""


def is_available() -> bool:
    """Unlike a count, it asks the driver, which may be too old. A later fork cannot use CUDA."""
    return bool(get_device_type()) and torch.accelerator.is_available()


def count_devices() -> int:
    return torch.accelerator.device_count() if get_device_type() else 0


@functools.cache
def has_devices() -> bool:
    """Cached, since until the accelerator is initialized each count queries the driver."""
    return count_devices() > 0


def get_device_module() -> Any:
    """Such as `torch.cuda`, for what `torch.accelerator` lacks."""
    return torch.get_device_module(get_device_type())


def get_device_uuid(device: Any) -> str:
    """Initializes the accelerator. `device` may be an index."""
    return str(get_device_module().get_device_properties(device).uuid)


def is_initialized() -> bool:
    return bool(get_device_type()) and get_device_module().is_initialized()


def is_accelerator(device: Any) -> bool:
    return device is not None and device.type == get_device_type()


def is_on_device(tensor: Any) -> bool:
    return not tensor.is_cpu and is_accelerator(tensor.device)


def get_current_device() -> Any:
    """This thread's device, which it initializes, or the CPU if there is none."""
    if not is_available():
        return torch.device("cpu")
    return torch.device(get_device_type(), torch.accelerator.current_device_index())


def select_device(local_rank: int) -> None:
    """Makes a device without an index mean this rank's, and initializes it."""
    if is_available():
        torch.accelerator.set_device_index(local_rank % count_devices())


def get_generator_state() -> Any:
    """None until the accelerator is initialized."""
    return get_device_module().get_rng_state(get_current_device()) if is_initialized() else None


def set_generator_state(state: Any) -> None:
    get_device_module().set_rng_state(state, get_current_device())


def seed_generators(seed: int) -> None:
    """Until the accelerator is initialized, torch defers this and formats the stack."""
    if has_devices():
        get_device_module().manual_seed_all(seed)


def run_backward_on_calling_thread() -> None:
    """On autograd's own thread for a device, a collective could not be interrupted.

    With one device per process, that thread has no benefit.
    """
    torch.autograd.set_multithreading_enabled(False)


def synchronize_stream(device: Any) -> None:
    """Waits for what has been queued on the current stream."""
    if is_accelerator(device):
        torch.accelerator.current_stream(device).synchronize()


def bind_to_current_stream[T](device: Any, function: Callable[..., T]) -> Callable[..., T]:
    """Wraps `function` so that any thread runs it on this thread's stream, and waits for that."""
    if not is_accelerator(device):
        return function
    return _bind_to_stream(torch.accelerator.current_stream(device), function)


def bind_to_side_stream[T](device: Any, function: Callable[[], T]) -> Callable[[], T]:
    """Like `bind_to_current_stream`, but overlaps with what this thread queues from now on.

    No tensor that `function` allocates may outlive it, since torch reuses memory by stream.
    """
    if not is_accelerator(device):
        return function
    event, stream = torch.accelerator.current_stream(device).record_event(), get_side_stream(device)

    def run_after_event() -> T:
        stream.wait_event(event)
        return function()

    return _bind_to_stream(stream, run_after_event)


@functools.cache
def get_side_stream(device: Any) -> Any:
    return torch.Stream(device, priority=-1)


def _bind_to_stream[T](stream: Any, function: Callable[..., T]) -> Callable[..., T]:
    def run_on_stream(*arguments: Any) -> T:
        torch.accelerator.set_device_index(stream.device_index)  # a new thread's is 0
        previous_stream = torch.accelerator.current_stream()
        torch.accelerator.set_stream(stream)
        try:
            return function(*arguments)
        finally:
            torch.accelerator.set_stream(previous_stream)
            stream.synchronize()

    return run_on_stream
