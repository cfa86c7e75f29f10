"""Private names of torch's profiler. Importing this module does not import torch."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

lazy import torch

from nbdist.system.import_hook import call_after_import
from nbdist.system.method_hooks import wrap_attribute


def call_on_profiler_change(callback: Callable[[bool], None]) -> None:
    """Passes whether a profiler is active: at once, and at each change. No public hook exists."""

    def set_enabled(original: Callable[[bool], None], is_enabled: bool) -> None:
        original(is_enabled)
        callback(is_enabled)

    def patch_module(module: Any) -> None:
        wrap_attribute(module, "_set_is_profiler_enabled", set_enabled)
        callback(module._is_profiler_enabled)

    call_after_import("torch.autograd.profiler", patch_module)


def record_event(name: str) -> AbstractContextManager[None]:
    """Like `record_function`, which takes ten times as long as a small collective."""
    return torch._C._profiler._RecordFunctionFast(name)


def begin_async_event(name: str) -> Callable[[], None]:
    """Returns a function that ends the event on any thread, as `record_function` cannot."""
    future: Any = torch.futures.Future()
    with torch.profiler.record_function(name) as event:
        event._call_end_callbacks_on_future(future)
    return lambda: future.set_result(None)
