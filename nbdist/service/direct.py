"""The `ClusterService` whose supervisor is in this process."""

import weakref
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

from nbdist.errors import ClusterError
from nbdist.protocol.service import JobSpec
from nbdist.serialization import Endpoint
from nbdist.supervisor.job import JobContext
from nbdist.supervisor.launchers.settings import Settings
from nbdist.supervisor.status import RankStatus
from nbdist.supervisor.supervisor import Supervisor
from nbdist.system.interrupts import InterruptGuard
from nbdist.tracking.activity import Activity
from nbdist.tracking.lifecycle import flush_runs

from .interface import STOPPED_MESSAGE, InheritedJob, JobWaiter
lazy from .retries.restartable_job import RestartableJob
lazy from .sweeps.scheduler import SweepScheduler


class DirectService:
    """Owns the current `Supervisor`. The ranks stop when this object is garbage-collected.

    Args:
        settings: How many ranks to start, and where.
        interrupts: Lets another thread cancel the start.
    """

    entry = None
    disconnect_reason = ""

    def __init__(self, settings: Settings, interrupts: InterruptGuard | None = None) -> None:
        self._restartable_jobs: weakref.WeakSet[RestartableJob] = weakref.WeakSet()
        self._set_supervisor(Supervisor(settings, interrupts=interrupts))

    @property
    def settings(self) -> Settings:
        return self.supervisor.settings

    @property
    def endpoint(self) -> Endpoint:
        return self.supervisor.processes.endpoint

    @property
    def is_running(self) -> bool:
        return self._finalizer.alive

    def submit_job(self, spec: JobSpec, context: JobContext) -> JobWaiter:
        if spec.sweep:
            return SweepScheduler(self, spec, spec.sweep, context).run_trials
        if spec.max_restarts:
            self._restartable_jobs.add(job := RestartableJob(self, spec, context))
            return job.run_attempts
        return partial(self.supervisor.run_job, self.supervisor.create_job(spec, context))

    def pop_inherited_jobs(self) -> list[InheritedJob]:
        return []

    def restart(
        self, settings: Settings, restore_spec: JobSpec | None, context: JobContext
    ) -> None:
        supervisor = Supervisor(settings, self.supervisor, bool(restore_spec), context.interrupts)
        try:
            if restore_spec:
                supervisor.run_job(supervisor.create_job(restore_spec, context))
        except BaseException:
            supervisor.stop()
            raise
        self._stop_supervisor(context.interrupts)
        self._set_supervisor(supervisor)

    def replace_supervisor(self, supervisor: Supervisor) -> None:
        """Kills the current ranks, and takes ownership of `supervisor`."""
        if not self._finalizer.detach():
            supervisor.kill_ranks()
            raise ClusterError(STOPPED_MESSAGE)
        old_supervisor = self.supervisor
        self._set_supervisor(supervisor)
        old_supervisor.kill_ranks()

    def stop(self, interrupts: InterruptGuard | None = None) -> None:
        self._stop_supervisor(interrupts)
        self.supervisor.finish_started_runs()
        flush_runs()

    def get_idle_ranks(self) -> list[int]:
        return self.supervisor.get_idle_ranks()

    def get_failed_ranks(self) -> list[int]:
        return self.supervisor.failed_ranks

    def get_rank_statuses(self) -> list[RankStatus]:
        return self.supervisor.get_rank_statuses()

    def get_activity(self) -> dict[int, Activity]:
        return self.supervisor.get_activity()

    def fetch_busy_stacks(self) -> dict[int, str]:
        return self.supervisor.fetch_busy_stacks()

    def query_idle_rank(self, query: Callable[..., Any], *arguments: Any) -> Any:
        return self.supervisor.query_idle_rank(query, *arguments)

    def release_payloads(self, ranks: Sequence[int]) -> None:
        self.supervisor.release_payloads(ranks)

    def interrupt_busy_ranks(self, ranks: Collection[int]) -> None:
        for job in list(self._restartable_jobs):
            job.interrupt_restart()
        self.supervisor.interrupt_busy_ranks(ranks)

    def _set_supervisor(self, supervisor: Supervisor) -> None:
        self.supervisor = supervisor
        self._finalizer = weakref.finalize(self, supervisor.stop)

    def _stop_supervisor(self, interrupts: InterruptGuard | None) -> None:
        if self._finalizer.detach():
            self.supervisor.stop(interrupts)
