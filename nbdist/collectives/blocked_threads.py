"""Records the threads that wait in Python, without a timeout, for another thread's collective.

Deadlock detection needs to know that such a thread cannot proceed. A thread that waits inside a
transport is reported by that transport's `blocked_thread_id` instead.

These are functions, not context managers: an interrupt at the start of an `__exit__` would leave
the thread recorded permanently.
"""

import threading
from collections.abc import Callable

_blocked_idents: set[int] = set()


def is_thread_blocked(thread: threading.Thread) -> bool:
    return thread.ident in _blocked_idents


def wait_for_event(event: threading.Event) -> None:
    """Like `event.wait()`, but the thread counts as blocked meanwhile."""
    ident = threading.get_ident()
    try:
        _blocked_idents.add(ident)
        event.wait()
    finally:
        _blocked_idents.discard(ident)


def call_with_lock(lock: threading.Lock | threading.RLock, function: Callable[[], object]) -> None:
    """Calls `function` while holding `lock`. The thread counts as blocked until it has the lock."""
    ident = threading.get_ident()
    try:
        _blocked_idents.add(ident)
        with lock:
            _blocked_idents.discard(ident)
            function()
    finally:
        _blocked_idents.discard(ident)
