"""Makes Gloo's receive from any source abortable. It is tied to no connection that could close."""

from collections.abc import Callable
from typing import Any

from nbdist.system.blocking_calls import start_call, wait_for_call


class AnySourceWork:
    """A proxy for `work` that waits on another thread, and calls `raise_if_aborted` meanwhile.

    After an abort that thread stays blocked on the old connections until Gloo's timeout.
    """

    def __init__(self, work: Any, raise_if_aborted: Callable[[], None]) -> None:
        self._work = work
        self._raise_if_aborted = raise_if_aborted

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)

    def wait(self, *args: Any, **kwargs: Any) -> bool:
        call = start_call(lambda: self._work.wait(*args, **kwargs))
        return bool(wait_for_call(call, self._raise_if_aborted))
