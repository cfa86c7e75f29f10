"""One attempt of a job, and the context that all attempts share with the client."""

import time
from dataclasses import replace
from typing import Any

from nbdist.errors import NbdistError
from nbdist.protocol.jobs import PROGRESS_BAR_TYPE
from nbdist.protocol.service import JobSpec
from nbdist.supervisor.failures import is_rank_exit, select_root_causes
from nbdist.supervisor.job import Job, JobContext
from nbdist.supervisor.observer import JobObserver
from nbdist.supervisor.supervisor import Supervisor
from nbdist.system.interrupts import InterruptGuard
from nbdist.tracking.repeated_runs import RepeatedRuns
from nbdist.tracking.run import Run, Status

_DEATH_REPORT_SECONDS = 1  # a survivor's error, as from Gloo or MPI, may precede a death's report


class AttemptAbandonedError(NbdistError):
    """A rank has died, and the survivors are not awaited."""


class AttemptJob(Job):
    """A job that logs to `runs`, and leaves them open.

    Args:
        previous: The attempt before it.
        can_restart: Whether a rank's death ends it at once, with `AttemptAbandonedError`.
    """

    def __init__(
        self,
        supervisor: Supervisor,
        spec: JobSpec,
        context: JobContext,
        runs: RepeatedRuns,
        previous: AttemptJob | None,
        can_restart: bool,
    ) -> None:
        default_run, open_run = runs.create_continuations()
        request = replace(
            supervisor.create_job(spec, context).request,
            default_run=default_run,
            open_run=open_run,
            attempt=runs.create_attempt(),
        )
        super().__init__(request, spec, context, supervisor.run_collector)
        self.default_run = runs.default_run
        self.status: Status = "failed"
        self._can_restart = can_restart
        self._start_time: float = previous._start_time if previous else time.monotonic()
        if previous:
            self._updated_runs = previous._updated_runs
            self.elapsed_seconds = time.monotonic() - self._start_time

    @property
    def is_retriable(self) -> bool:
        """False after an interrupt, a timeout, or an exception that no death can have caused."""
        now, causes = time.monotonic(), select_root_causes(self.failures).values()
        names = {failure.name for failure in causes if not is_rank_exit(failure)} - {"PeerError"}
        return not (
            self.interrupts.count
            or "KeyboardInterrupt" in names
            or (names and now > self.first_failure_time + _DEATH_REPORT_SECONDS)
            or (self.timeout_seconds and now > self._start_time + self.timeout_seconds)
        )

    def process_events(self, *, wait: bool) -> None:
        super().process_events(wait=wait)
        has_dead_rank = any(map(is_rank_exit, self.failures.values()))
        if has_dead_rank and self._can_restart and self.is_retriable:
            raise AttemptAbandonedError

    def record_final_status(self, status: Status) -> None:
        self.status = status

    def finish_runs(self, status: Status) -> None:
        """For the last attempt."""
        super().record_final_status(status)


class NestedInterruptGuard(InterruptGuard):
    """Shares the count of an `outer` guard, which stays acquired when this one is released."""

    def __init__(self, outer: InterruptGuard) -> None:
        self._outer = outer

    @property
    def count(self) -> int:
        return self._outer.count

    @count.setter
    def count(self, count: int) -> None:
        self._outer.count = count

    def acquire(self) -> None:
        pass

    def release(self) -> None:
        pass

    def record_interrupt(self, *_: object) -> None:
        self._outer.record_interrupt()


class SharedObserver:
    """Passes the events of several jobs to one observer, as those of a job that has not ended."""

    def __init__(self, observer: JobObserver) -> None:
        self._observer = observer
        self._has_open_line: dict[tuple[int, str], bool] = {}
        self._open_bars: dict[tuple[int, object], dict[str, Any]] = {}

    def on_text(self, rank: int, stream_name: str, text: str) -> None:
        self._has_open_line[rank, stream_name] = not text.endswith("\n")
        self._observer.on_text(rank, stream_name, text)

    def on_display(self, rank: int, message_type: str, content: dict[str, Any]) -> None:
        if message_type == PROGRESS_BAR_TYPE:
            self._open_bars[rank, content["id"]] = content
            if content["is_closed"]:
                del self._open_bars[rank, content["id"]]
        self._observer.on_display(rank, message_type, content)

    def on_rank_finished(self, rank: int) -> None:
        """The rank may run the job again."""

    def on_notice(self, text: str) -> None:
        self._observer.on_notice(text)

    def on_run_updated(self, run: Run) -> None:
        self._observer.on_run_updated(run)

    def on_tick(self) -> None:
        self._observer.on_tick()

    def flush_output(self) -> None:
        self._observer.flush_output()

    def close(self) -> None:
        """Another job may follow."""

    def end_open_rows(self) -> None:
        """Ends the lines and progress bars of ranks that are being replaced."""
        for (rank, stream_name), is_open in list(self._has_open_line.items()):
            if is_open:
                self.on_text(rank, stream_name, "\n")
        for (rank, _), content in list(self._open_bars.items()):
            self.on_display(rank, PROGRESS_BAR_TYPE, content | {"is_closed": True})
