"""The handles that the backend's calls return. torch dictates their method names."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from nbdist.collectives.executor import Handle
from nbdist.collectives.point_to_point import ReceiveHandle
from nbdist.errors import PeerError


class Work(dist.Work):
    """Adapts a `Handle` to torch's interface. With `handle=None`, the call has already completed.

    It waits in Python, so that the wait is interruptible.
    """

    def __init__(self, outputs: Any, handle: Handle | None = None) -> None:
        super().__init__()
        self._outputs = outputs
        self._handle = handle

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        """As in torch, a zero `timeout` means no timeout."""
        if self._handle is None:
            return True
        if timeout and not self._handle.done(timeout.total_seconds()):
            raise PeerError(
                f"the call did not complete within timeout={timeout}. It is still pending; "
                "call wait() again."
            )
        self._handle.wait()
        return True

    def is_completed(self) -> bool:
        return self._handle is None or self._handle.done()

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def exception(self) -> Any:
        return self._handle and self._handle.error

    def result(self) -> Any:
        self.wait()
        return self._outputs

    def get_future(self) -> Any:
        future: torch.futures.Future[Any] = torch.futures.Future()

        def complete_future() -> None:
            if error := self.exception():
                future.set_exception(error)
            else:
                future.set_result(self._outputs)

        if self._handle is None:
            complete_future()
        else:
            self._handle.add_done_callback(complete_future)
        return future


class ReceiveWork(Work):
    """The Work of a receive, which also reports the sender's index in `group_ranks`."""

    def __init__(self, outputs: Any, handle: ReceiveHandle, group_ranks: tuple[int, ...]) -> None:
        super().__init__(outputs, handle)
        self._receive_handle = handle
        self._group_ranks = group_ranks

    def source_rank(self) -> int:
        return self._group_ranks.index(self._receive_handle.source)

    _source_rank = source_rank  # the name that `dist.recv` calls
