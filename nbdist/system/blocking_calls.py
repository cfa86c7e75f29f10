"""Waits for calls that block in C++, where neither a signal nor a peer's failure reaches them."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait

_POLL_INTERVAL_SECONDS = 0.05


def start_call[T](function: Callable[[], T]) -> Future[T]:
    """Runs `function` on a new thread which, unlike an executor's, does not delay the exit."""
    result = Future[T]()

    def run_function() -> None:
        try:
            result.set_result(function())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run_function, daemon=True).start()
    return result


def wait_for_call[T](result: Future[T], check: Callable[[], object]) -> T:
    """Returns the call's result. An interrupt, or an error from `check`, abandons the call."""
    while wait([result], _POLL_INTERVAL_SECONDS).not_done:
        check()
    return result.result()
