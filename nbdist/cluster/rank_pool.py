"""The state that a `Cluster` shares with the views that its `options` method returns."""

import time
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from functools import partial

from nbdist.engine import tasks
from nbdist.errors import ClusterError
from nbdist.protocol.service import JobSpec
from nbdist.service.interface import JOB_STOP_TIMEOUT_SECONDS, STOPPED_MESSAGE, ClusterService
from nbdist.supervisor.launchers.settings import Settings

from .all_variables import AllVariables, restart_with_all_variables
from .background import BackgroundJob, FinishCallback, JobSubmitter, wait_for_jobs
from .inherited_jobs import print_job_heading, print_unavailable_ranks
from .reservations import Holder, Reservation, ReservationTable, format_code_label
from .submission import JobOptions, create_foreground_context
from .sweep import Sweep
from .variables import KeptVariables, export_variables

_RESTART_REASON = "a job with max_restarts reserves all ranks, since a restart replaces them all"


class RankPool:
    """A cluster's service, the reservations of its ranks, and its background jobs."""

    def __init__(self, service: ClusterService) -> None:
        self.service = service
        self.reservations = ReservationTable()
        self.background_jobs: list[BackgroundJob] = []
        """Those that are running, or whose error `wait_for_background_jobs` has yet to raise."""

    def get_running_service(self) -> ClusterService:
        if not self.service.is_running:
            raise ClusterError(STOPPED_MESSAGE)
        return self.service

    def reserve_for_job(
        self, ranks: Sequence[int], holder: Holder, is_restartable: bool = False
    ) -> Reservation:
        """Reserves ranks for the user's code, and discards the finished background jobs on them."""
        if is_restartable:
            ranks = range(self.service.settings.size)
            holder = Holder(holder.get_label, holder.is_background, _RESTART_REASON)
        previous_jobs = self._select_background_jobs(ranks)
        with ExitStack() as stack:
            reservation = stack.enter_context(self.reservations.reserve_ranks(ranks, holder))
            for job in previous_jobs:
                job.flush_output()
            self._discard_background_jobs(previous_jobs)
            stack.pop_all()
        return reservation

    def start_background_job(
        self, options: JobOptions, code: str, cell_number: int | None, on_finished: FinishCallback
    ) -> None:
        service = self.get_running_service()
        spec = options.create_spec(
            service.settings.size, tasks.execute_cell, code, cell_number, get_source=lambda: code
        )
        holder = Holder(partial(format_code_label, code, cell_number), is_background=True)
        self.submit_in_background(spec, holder, on_finished)

    def submit_in_background(
        self, spec: JobSpec, holder: Holder, on_finished: FinishCallback, sweep: Sweep | None = None
    ) -> None:
        reservation = self.reserve_for_job(spec.ranks, holder, bool(spec.max_restarts))
        submit = partial(self.service.submit_job, spec)
        self._follow_in_background(submit, spec.plot, spec.ranks, reservation, on_finished, sweep)

    def resume_jobs(self, on_finished: FinishCallback) -> None:
        """Reports what has ended with no client, and makes each running job a background job."""
        jobs = self.service.pop_inherited_jobs()
        for info, follow in jobs:
            ranks = range(self.service.settings.size) if info.is_restartable else info.ranks
            for predecessor in self._select_background_jobs(ranks):
                predecessor.wait_until_finished(timeout=None)
            print_job_heading(info)
            holder = Holder(partial(format_code_label, info.source), is_background=True)
            reservation = self.reserve_for_job(info.ranks, holder, info.is_restartable)
            sweep = Sweep(info.sweep) if info.sweep else None
            job = self._follow_in_background(
                follow, info.plot, info.ranks, reservation, on_finished, sweep
            )
            if info.end_time:
                job.wait_until_finished(timeout=None)
                job.flush_output()
        if all(job.info.has_succeeded for job in jobs):  # otherwise a job's error names them
            print_unavailable_ranks(self.service.get_rank_statuses())

    def wait_for_background_jobs(self, ranks: Collection[int] | None) -> None:
        """Waits for those that hold any of `ranks`, or for all."""
        jobs = self._select_background_jobs(ranks)
        try:
            wait_for_jobs([job for job in jobs if not job.is_reported])
        finally:
            self._discard_background_jobs([job for job in jobs if job.wait_until_finished()])

    def interrupt(self, ranks: Collection[int]) -> None:
        """Interrupts each job that holds any of `ranks`, on all of its ranks."""
        other_ranks = set(ranks)
        for job in self._select_background_jobs(ranks):
            if not job.wait_until_finished():
                job.interrupt()
                other_ranks -= job.reserved_ranks
        for owner in set(self.reservations.get_owners().values()):
            if owner.interrupts and not other_ranks.isdisjoint(owner.ranks):
                owner.interrupts.record_interrupt()
                other_ranks -= owner.ranks
        if other_ranks:
            self.service.interrupt_busy_ranks(other_ranks)

    def restart(self, settings: Settings, kept_names: Sequence[str], keep_all: bool) -> None:
        """Stops the old ranks only after the new ones have the kept variables."""
        with self.reserve_for_job(range(self.service.settings.size), Holder(lambda: "restart")):
            service = self.get_running_service()

            def restart_ranks(kept: AllVariables | KeptVariables | None) -> None:
                restore_spec = kept.create_restore_spec(settings.size) if kept else None
                context = create_foreground_context(True, range(settings.size))
                service.restart(settings, restore_spec, context)
                if kept:
                    kept.print_notices()

            if keep_all:
                restart_with_all_variables(service, kept_names, settings, restart_ranks)
            elif kept_names:
                restart_ranks(export_variables(service, kept_names, settings))
            else:
                restart_ranks(None)

    def stop(self) -> None:
        jobs = [job for job in self._select_background_jobs(None) if not job.wait_until_finished()]
        for job in jobs:
            job.interrupt()
        deadline = time.monotonic() + JOB_STOP_TIMEOUT_SECONDS
        for job in jobs:
            job.wait_until_finished(timeout=deadline - time.monotonic())
        self.service.stop()

    def _select_background_jobs(self, ranks: Collection[int] | None) -> list[BackgroundJob]:
        jobs = self.background_jobs.copy()
        return [job for job in jobs if ranks is None or not job.reserved_ranks.isdisjoint(ranks)]

    def _discard_background_jobs(self, jobs: Sequence[BackgroundJob]) -> None:
        for job in jobs:
            with suppress(ValueError):  # another thread has discarded it
                self.background_jobs.remove(job)

    def _follow_in_background(
        self,
        submit_job: JobSubmitter,
        plot: bool,
        ranks: Sequence[int],
        reservation: Reservation,
        on_finished: FinishCallback,
        sweep: Sweep | None,
    ) -> BackgroundJob:
        if sweep:
            submit_job = partial(sweep._follow_job, submit_job)
        with ExitStack() as stack:
            stack.enter_context(reservation)
            job = BackgroundJob(submit_job, plot, ranks, reservation, on_finished)
            stack.pop_all()
        if sweep:
            sweep._background_jobs = [job]
        self.background_jobs.append(job)
        job.start_thread()
        return job
