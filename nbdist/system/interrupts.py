"""Defers SIGINT where it would lose a message, leak a process or split an update."""

import _signal  # type: ignore[import-not-found]  # signal.signal's enum lookup would slow a small step
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self


class InterruptGuard:
    """Counts interrupts between `acquire` and `release`, or in a `with` block, without raising.

    Signals reach only the main thread. On any other, it counts only calls of `record_interrupt`.

    Args:
        redeliver: Whether `release` raises a deferred interrupt. Else the caller reads `count`.
    """

    def __init__(self, *, redeliver: bool = True) -> None:
        self.count = 0
        self.signal_count = 0
        """How many of the interrupts were a SIGINT."""
        self.on_request: Callable[[], None] | None = None
        """Called for each other interrupt, on the thread that records it."""
        self._redeliver = redeliver
        self._previous_handler: Any = None
        self._is_committing = False

    def __enter__(self) -> Self:
        self.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def acquire(self) -> None:
        if self._previous_handler is None and is_main_thread():
            self._previous_handler = _signal.signal(signal.SIGINT, self.record_interrupt)

    def acquire_collectively[T](self, commit: Callable[[], T]) -> T:
        """Acquires, and returns `commit()`: a collective that commits all ranks to the work.

        `commit` may wait indefinitely for a peer, so a second interrupt during it is not deferred.
        """
        self._is_committing = True
        self.acquire()
        result = commit()
        self._is_committing = False
        return result

    def release(self) -> None:
        if self._previous_handler is None or not is_main_thread():
            return
        handler, self._previous_handler = self._previous_handler, None
        _signal.signal(signal.SIGINT, handler)
        if self._redeliver and self.count:
            self.count = 0
            signal.raise_signal(signal.SIGINT)

    def record_interrupt(self, *signal_arguments: object) -> None:
        self.count += 1
        if signal_arguments:
            self.signal_count += 1
        elif self.on_request:
            self.on_request()
        if self._is_committing and self.count > 1:
            self.release()

    def raise_if_interrupted(self) -> None:
        if self.count:
            with hide_interrupt_traceback():
                raise KeyboardInterrupt


def get_interrupt_handler() -> Any:
    """Returns the SIGINT handler, disregarding a guard whose ranks have not committed yet."""
    handler = _signal.getsignal(signal.SIGINT)
    guard = getattr(handler, "__self__", None)
    if isinstance(guard, InterruptGuard) and guard._is_committing:
        return guard._previous_handler
    return handler


def is_interrupt_deferred() -> bool:
    return isinstance(getattr(get_interrupt_handler(), "__self__", None), InterruptGuard)


@contextmanager
def hide_interrupt_traceback() -> Iterator[None]:
    """Makes IPython show a `KeyboardInterrupt` from the block without the frames of nbdist."""
    try:
        yield
    except KeyboardInterrupt as error:
        if type(error) is KeyboardInterrupt:  # a subclass renders itself
            vars(error)["_render_traceback_"] = partial(list, ["\x1b[31mKeyboardInterrupt\x1b[0m"])
        raise


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
