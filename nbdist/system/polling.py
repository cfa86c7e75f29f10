"""Waits for a condition that has no event to block on."""

import time
from collections.abc import Callable


def wait_until(
    condition: Callable[[], object], timeout_seconds: float, interval_seconds: float = 0.002
) -> bool:
    """Returns whether `condition()` became true within `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(interval_seconds)
    return True
