"""Runs a job on a thread, so that the kernel can execute other cells meanwhile."""

import threading
from collections.abc import Callable, Sequence

from nbdist.errors import CellError
from nbdist.supervisor import observer as observers
from nbdist.supervisor.failures import merge_cell_errors
from nbdist.supervisor.job import JobContext
from nbdist.system.interrupts import InterruptGuard

from .reservations import Reservation

type JobSubmitter = Callable[[JobContext], Callable[[], object]]
type FinishCallback = Callable[[CellError | None], None]


class BackgroundJob:
    """The thread of a background cell, with its error and its interrupts.

    Creating it submits the job. Its thread releases `reservation` after `on_finished` has returned.
    """

    def __init__(
        self,
        submit_job: JobSubmitter,
        plot: bool,
        ranks: Sequence[int],
        reservation: Reservation,
        on_finished: FinishCallback,
    ) -> None:
        self.reserved_ranks = reservation.ranks
        self.interrupts = InterruptGuard(redeliver=False)
        self.error: BaseException | None = None
        self.is_reported = False
        """Whether a wait has seen its end, and so has raised its error."""
        self._is_finished = threading.Event()
        self._observer = observers.create_background_observer(plot, ranks, self.interrupt)
        arguments = (
            submit_job(JobContext(self._observer, self.interrupts)),
            on_finished,
            reservation,
        )
        self._thread = reservation.thread = threading.Thread(
            target=self._run_and_notify, args=arguments, name="nbdist cell", daemon=True
        )

    def start_thread(self) -> None:
        self._thread.start()

    def flush_output(self) -> None:
        """Shows the output that is held back until the kernel waits for the job."""
        self._observer.on_wait()

    def wait_until_finished(self, timeout: float | None = 0) -> bool:
        """Returns whether the job has finished, after waiting up to `timeout` seconds."""
        return self._is_finished.wait(timeout)

    def interrupt(self) -> None:
        self.interrupts.record_interrupt()

    def _run_and_notify(
        self, wait_for_job: Callable[[], object], on_finished: FinishCallback, held: Reservation
    ) -> None:
        try:
            try:
                wait_for_job()
            except CellError as error:
                on_finished(error)
                raise
            on_finished(None)
        except BaseException as error:
            self.error = error
        try:
            with held:
                self._observer.on_background_finished(self.error)
        finally:
            self._is_finished.set()


class _ForwardingGuard(InterruptGuard):
    """Passes each SIGINT to several jobs."""

    def __init__(self, jobs: Sequence[BackgroundJob]) -> None:
        super().__init__(redeliver=False)
        self._jobs = jobs

    def record_interrupt(self, *signal_arguments: object) -> None:
        for job in self._jobs:
            job.interrupts.record_interrupt(*signal_arguments)


def wait_for_jobs(jobs: Sequence[BackgroundJob]) -> None:
    """Raises one error for all of `jobs` that failed. A SIGINT during the wait interrupts them."""
    for job in jobs:
        job.flush_output()
    with _ForwardingGuard(jobs):
        for job in jobs:
            while not job.wait_until_finished(timeout=0.05):
                pass
    for job in jobs:
        job.is_reported = True
        job.flush_output()
    if errors := [job.error for job in jobs if job.error]:
        raise _combine_errors(errors)


def _combine_errors(errors: list[BaseException]) -> BaseException:
    if len(errors) > 1 and any(isinstance(error, CellError) for error in errors):
        return merge_cell_errors(errors)
    first, *others = sorted(errors, key=lambda error: isinstance(error, KeyboardInterrupt))
    for other in others:
        first.add_note(f"Another background cell ended with {type(other).__name__}: {other}")
    return first
