"""Records collectives as events of `torch.profiler`.

A group uses this module only while a profiler is active, so it costs nothing at other times.
"""

from collections.abc import Callable, Sequence
from typing import Any

from nbdist.compat.torch_profiler import begin_async_event, record_event

MESSAGE_LABEL = "message"
"""The label of the broadcasts between two ranks that implement `send` and `recv`."""

is_profiler_active = False


class RecordingTransport:
    """Passes validated calls to `transport`, each within an event. `rank` is the world rank."""

    def __init__(self, transport: Any, rank: int) -> None:
        self._transport = transport
        self._rank = rank

    @property
    def call_count(self) -> int:
        return int(self._transport.call_count)

    def barrier(self, *arguments: Any) -> Any:
        return self._record_call("barrier", 0, "barrier", *arguments)

    def run_guarded_transfer(self, name: str, nbytes: int, *arguments: Any) -> Any:
        return self._record_call(name, nbytes, "run_guarded_transfer", name, nbytes, *arguments)

    def broadcast(self, x: object, root: int, inplace: bool, label: str) -> Any:
        direction = "send" if root == self._rank else "recv"
        name = direction if label == MESSAGE_LABEL else "broadcast"
        return self._record_call(name, _count_bytes(x), "broadcast", x, root, inplace, label)

    def allreduce(self, *arguments: Any) -> Any:
        return self._record_array_call("allreduce", *arguments)

    def reduce_scatter(self, *arguments: Any) -> Any:
        return self._record_array_call("reduce_scatter", *arguments)

    def allgather(self, *arguments: Any) -> Any:
        return self._record_array_call("allgather", *arguments)

    def alltoall(self, *arguments: Any) -> Any:
        return self._record_array_call("alltoall", *arguments)

    def _record_array_call(self, method: str, *arguments: Any) -> Any:
        return self._record_call(method, _count_bytes(arguments[0]), method, *arguments)

    def _record_call(self, name: str, nbytes: int, method: str, *arguments: Any) -> Any:
        with record_event(_format_event_name(name, nbytes)):
            return getattr(self._transport, method)(*arguments)


def record_async_call[T](
    function: Callable[[], T], name: str, arguments: Sequence[Any]
) -> Callable[[], T]:
    """Begins an event that ends when the result has been called, on another thread.

    A profiler sees only the thread that started it, so the executor's own events are dropped.
    The size is that of the last of `arguments` with arrays, since outputs precede inputs.
    """
    nbytes = next(filter(None, map(_count_bytes, reversed(arguments))), 0)
    end_event = begin_async_event(_format_event_name(f"{name}_async", nbytes))

    def call_and_end_event() -> T:
        try:
            return function()
        finally:
            end_event()

    return call_and_end_event


def _count_bytes(x: Any) -> int:
    if isinstance(x, list | tuple):
        return sum(map(_count_bytes, x))
    if getattr(x, "is_sparse", False):  # its `nbytes` raises
        return 0
    return int(getattr(x, "nbytes", 0))


def _format_event_name(name: str, nbytes: int) -> str:
    """The size is part of the name, so that it appears in tables as well as in traces."""
    return f"nbdist::{name} ({nbytes:,} bytes)" if nbytes else f"nbdist::{name}"
