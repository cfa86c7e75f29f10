"""Delivers each interrupt to the job for which it was requested, and to no later one."""

import asyncio
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from nbdist.system.interrupts import get_interrupt_handler, is_interrupt_deferred

_RETRY_INTERVAL_SECONDS = 1.0


class InterruptHandler:
    """A rank's SIGINT handler. It calls `on_interrupt` just before it interrupts a job."""

    def __init__(self, on_interrupt: Callable[[], None]) -> None:
        self.job_id: int | None = None
        """The job whose task is running."""
        self.interrupted_job_id = 0
        """The last job in which an interrupt was raised."""
        self.create_error: Callable[[], BaseException] = KeyboardInterrupt
        """Returns the exception that an interrupt raises."""
        self._on_interrupt = on_interrupt
        self._awaited_task: asyncio.Future[Any] | None = None
        self._pending_job_id = 0
        """The job for which an interrupt has been requested but not yet raised."""

    def install_sigint_handler(self) -> None:
        """ipykernel's handler would raise anywhere, even while a result is being sent."""
        signal.signal(signal.SIGINT, self.raise_pending_interrupt)

    def set_current_job(self, job_id: int | None) -> None:
        self.job_id = job_id

    def raise_pending_interrupt(self, *_: object) -> None:
        if self._is_interrupt_pending():
            self.raise_interrupt()

    def can_interrupt(self) -> bool:
        """False while interrupts are deferred, or go to a handler that the user has installed."""
        return bool(get_interrupt_handler() == self.raise_pending_interrupt)

    def raise_interrupt(self) -> None:
        """Interrupts the current job. Call it on the main thread."""
        self._pending_job_id, self.interrupted_job_id = 0, self.job_id or 0
        self._on_interrupt()
        task = self._awaited_task
        if not task or asyncio.current_task(task.get_loop()):
            raise self.create_error()
        task.get_loop().call_soon_threadsafe(task.cancel)

    async def await_cancellable(self, task: asyncio.Future[Any]) -> Any:
        """A suspended cell runs no code in which to raise, so an interrupt cancels `task`."""
        self._awaited_task = task
        try:
            return await task
        finally:
            self._awaited_task = None

    def interrupt_job(self, job_id: int) -> None:
        """Interrupts at once. Any thread may call it, before the job's start or after its end."""
        self._pending_job_id = job_id
        if self._is_interrupt_pending():
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
            threading.Thread(target=self._signal_group_until_delivered, daemon=True).start()

    def _is_interrupt_pending(self) -> bool:
        return self.job_id is not None and self.job_id <= self._pending_job_id

    def _signal_group_until_delivered(self) -> None:
        """`os.system` ignores SIGINT until its command ends, so the command is signalled too."""
        time.sleep(_RETRY_INTERVAL_SECONDS)
        while self._is_interrupt_pending():
            if not is_interrupt_deferred():
                os.killpg(0, signal.SIGINT)
            time.sleep(_RETRY_INTERVAL_SECONDS)
