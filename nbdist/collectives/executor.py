"""Runs a group's asynchronous calls in submission order on a background thread."""

import itertools
import threading
import traceback
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, Protocol

from nbdist.errors import NbdistError

from . import diagnosis, stop_points
from .blocked_threads import wait_for_event


class Handle:
    """The state of an asynchronous call. The call completes or fails before its cell ends."""

    def __init__(self, function: Callable[[], Any] | None = None) -> None:
        self.error: Exception | None = None
        self._function = function
        self._call_site = diagnosis.get_call_site()
        self._result: Any = None
        self._finished = threading.Event()
        self._callbacks: list[Callable[[], None]] = []

    def done(self, timeout: float = 0) -> bool:
        """Returns whether the call has completed or failed.

        Args:
            timeout: The maximum number of seconds to wait for that.
        """
        return self._finished.wait(timeout) if timeout else self._finished.is_set()

    def wait(self) -> Any:
        """Waits for the call, and returns its result or raises its error."""
        if not self._finished.is_set():
            wait_for_event(self._finished)
        _unawaited_handles.pop(self, None)
        if self.error:
            if isinstance(self.error, stop_points.StopError):
                stop_points.policy.handle_stop(self.error)
            raise self.error
        return self._result

    def add_done_callback(self, callback: Callable[[], None]) -> None:
        """Calls `callback` once the call has finished, on whichever thread sees that first."""
        self._callbacks.append(callback)
        if self.done():
            self._run_callbacks()

    def set_finished(self, error: Exception | None = None) -> None:
        self.error, self._function = error, None
        self._finished.set()
        self._run_callbacks()

    def _run_call(self) -> None:
        diagnosis.submitted_call.call_site = self._call_site
        try:
            self._result = self._function and self._function()
        except Exception as error:
            self.set_finished(error)
        except BaseException as error:  # such as a hook's `SystemExit`, which would end the thread
            self.set_finished(NbdistError(f"the call at {self._call_site} raised {error!r}"))
        else:
            self.set_finished()

    def _run_callbacks(self) -> None:
        while self._callbacks:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:  # the other thread has popped the last one
                return
            try:
                callback()
            except Exception, SystemExit:  # later callbacks and queued calls must still run
                traceback.print_exc()


class ContinuousTask(Protocol):
    """Submits asynchronous calls until it is stopped."""

    def finish_background_task(self) -> None:
        """A collective that stops the task at the end of a job."""

    def abort_background_task(self) -> None:
        """Resets the task after its job has failed and its calls have finished."""


continuous_tasks: dict[ContinuousTask, float] = {}
"""The running tasks, each with a sort key that is the same on all ranks."""

_unawaited_handles: dict[Handle, None] = {}
"""An ordered set of the calls that may be running or have failed, and were not waited for."""


def track_handle(handle: Handle) -> None:
    """Makes the end of the job wait for `handle`, and raise its error if nothing else has."""
    _unawaited_handles[handle] = None
    for oldest in list(itertools.islice(_unawaited_handles, 2)):  # keeps the set small
        if oldest.done() and not oldest.error:
            _unawaited_handles.pop(oldest, None)


def wait_for_async_calls() -> None:
    """Waits for all asynchronous calls, and raises the first error that was not yet raised."""
    for task in sorted(continuous_tasks, key=continuous_tasks.__getitem__):
        task.finish_background_task()
    for handle in list(_unawaited_handles):
        handle.wait()


def discard_async_calls() -> None:
    """Waits for all calls, ignoring errors. End the job first, which makes waiting calls fail."""
    for handle in list(_unawaited_handles):
        wait_for_event(handle._finished)
    _unawaited_handles.clear()
    while continuous_tasks:
        continuous_tasks.popitem()[0].abort_background_task()


class CollectiveExecutor:
    """A queue of calls and the thread that runs them. One thread at a time may submit to it."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[Handle | None] = SimpleQueue()
        self._last_call_finished = threading.Event()
        self._last_call_finished.set()
        self._submitting_thread = threading.current_thread()
        self.thread = threading.Thread(
            target=_run_queued_calls, args=[self._queue], name="nbdist executor", daemon=True
        )
        self.thread.start()
        weakref.finalize(self, self._queue.put, None)

    @property
    def is_busy(self) -> bool:
        return not self._last_call_finished.is_set()

    def submit_call(self, function: Callable[[], Any]) -> Handle:
        self._acquire_ownership()
        handle = Handle(function)
        try:
            self._queue.put(handle)
        finally:  # a queued call must be waited for, even if an interrupt arrives now
            self._last_call_finished = handle._finished
            track_handle(handle)
        return handle

    def drain_queue(self) -> None:
        """Waits for the submitted calls, so that a blocking call runs in program order."""
        self._acquire_ownership()
        if not self._last_call_finished.is_set():
            wait_for_event(self._last_call_finished)

    def _acquire_ownership(self) -> None:
        if self.is_busy and self._submitting_thread is not threading.current_thread():
            raise NbdistError(f"the call is refused: {diagnosis.CONCURRENT_USE_MESSAGE}")
        self._submitting_thread = threading.current_thread()


def _run_queued_calls(queue: SimpleQueue[Handle | None]) -> None:
    while handle := queue.get():
        handle._run_call()
        del handle  # otherwise its arrays would stay alive until the next call
