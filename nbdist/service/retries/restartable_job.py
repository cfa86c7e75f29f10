"""Saves a job's inputs, runs it, and after a rank's death repeats it on new ranks."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any, Protocol

from nbdist.engine.job_inputs import export_inputs, restore_inputs
from nbdist.errors import CellError, ClusterError
from nbdist.protocol.service import JobSpec
from nbdist.serialization import SerializedPayload
from nbdist.serialization.stored_payloads import StoredPayload
from nbdist.supervisor.failures import is_rank_exit, summarize_failures
from nbdist.supervisor.job import Job, JobContext
from nbdist.supervisor.supervisor import Supervisor
from nbdist.system.rank_format import format_ranks
from nbdist.tracking.run import Status, get_status_for_error

from ..interface import STOPPED_MESSAGE
from .attempt import AttemptAbandonedError, AttemptJob, NestedInterruptGuard, SharedObserver
from .standby import Standby


class SupervisorOwner(Protocol):
    """The service, which survives its ranks."""

    supervisor: Supervisor

    @property
    def is_running(self) -> bool:
        """False once it is being stopped, which kills ranks too."""

    def replace_supervisor(self, supervisor: Supervisor) -> None:
        """Kills the current ranks, and takes ownership of `supervisor`."""


class RestartableJob:
    """A job with `max_restarts`. Creating it saves its inputs, and `run_attempts` runs it.

    Raises:
        ClusterError: A variable that the job uses cannot be saved.
    """

    def __init__(self, owner: SupervisorOwner, spec: JobSpec, context: JobContext) -> None:
        self._owner, self._spec = owner, spec
        self._outer_interrupts = context.interrupts
        self._interrupts = NestedInterruptGuard(context.interrupts)
        self._observer = SharedObserver(context.observer)
        self._context = context._replace(observer=self._observer, interrupts=self._interrupts)
        self._restart_count = 0
        self._is_restarting = False
        with ExitStack() as self._resources:
            self._resources.callback(context.observer.close)
            with context.interrupts:
                self._arguments = [
                    StoredPayload(value, self._interrupts)
                    if isinstance(value, SerializedPayload)
                    else value
                    for value in spec.arguments
                ]
                self._inputs = self._save_inputs()
            # A traceback may keep this object, but must not keep the files.
            self._resources.callback(self._arguments.clear)
            self._resources.callback(self._inputs.clear)
            supervisor = owner.supervisor
            self._runs = self._resources.enter_context(
                supervisor.run_collector.repeat_runs(len(supervisor.ranks), spec.run_name)
            )
            self._attempt = self._create_attempt(None)  # now, with the client's present state
            self._resources = self._resources.pop_all()

    def run_attempts(self) -> list[SerializedPayload]:
        """Returns or raises as `Supervisor.run_job` does for the last attempt."""
        status: Status = "finished"
        with self._outer_interrupts:
            try:
                with self._resources:
                    return self._run_until_final()
            except BaseException as error:
                status = (
                    get_status_for_error(error) if self._is_restarting else self._attempt.status
                )
                raise
            finally:
                self._runs.finish_attempts()
                self._attempt.finish_runs(status)

    def interrupt_restart(self) -> None:
        """Between attempts, no rank is running the job, so an interrupt must come here."""
        if self._is_restarting:
            self._interrupts.record_interrupt()

    def _save_inputs(self) -> dict[int, StoredPayload]:
        supervisor, ranks = self._owner.supervisor, self._spec.ranks
        try:
            with ExitStack() as stack:
                arguments = self._spec.task, *self._serve_arguments(stack)
                spec = JobSpec(export_inputs, arguments, ranks)
                payloads = supervisor.run_job(supervisor.create_job(spec, self._context))
            stored = [StoredPayload(payload, self._interrupts) for payload in payloads]
            return dict(zip(ranks, stored, strict=True))
        except CellError as error:
            if any(map(is_rank_exit, error.failures.values())) or not error.failures:
                raise
            raise ClusterError(
                f"the job has not run, because max_restarts={self._spec.max_restarts} could not "
                f"save the variables that it uses: {summarize_failures(error.failures)}. "
                "Delete that variable with `del`, and create it inside the job."
            ) from None
        finally:
            supervisor.release_payloads(ranks)

    def _serve_arguments(self, stack: ExitStack) -> tuple[Any, ...]:
        endpoint = self._owner.supervisor.processes.endpoint
        return tuple(
            stack.enter_context(value.serve_payload(endpoint))
            if isinstance(value, StoredPayload)
            else value
            for value in self._arguments
        )

    def _create_attempt(self, previous: AttemptJob | None) -> AttemptJob:
        spec = replace(self._spec, arguments=self._serve_arguments(self._resources))
        can_restart = self._restart_count < spec.max_restarts
        supervisor = self._owner.supervisor
        return AttemptJob(supervisor, spec, self._context, self._runs, previous, can_restart)

    def _run_until_final(self) -> list[SerializedPayload]:
        while self._restart_count < self._spec.max_restarts:
            with closing(Standby(self._owner.supervisor)) as standby:
                try:
                    return self._owner.supervisor.run_job(self._attempt)
                except AttemptAbandonedError:
                    cause = self._describe_deaths(self._attempt)
                except ClusterError:
                    cause = self._describe_deaths(self._attempt)
                    if not (cause and self._attempt.is_retriable):
                        raise
                self._restart_ranks(cause, standby)
        return self._owner.supervisor.run_job(self._attempt)

    def _restart_ranks(self, cause: str, standby: Standby) -> None:
        """Prepares the next attempt. A failed start, or a death, uses up another restart."""
        self._is_restarting, causes = True, [cause]
        self._observer.end_open_rows()
        while self._restart_count < self._spec.max_restarts:
            if not self._owner.is_running:
                raise ClusterError(STOPPED_MESSAGE)
            self._restart_count += 1
            self._announce_restart(causes[-1])
            try:
                self._replace_ranks(standby)
            except ClusterError as error:
                causes.append(str(error))
                continue
            if cause := self._restore_inputs():
                causes.append(cause)
                continue
            self._attempt, self._is_restarting = self._create_attempt(self._attempt), False
            return
        raise CellError(
            f"{causes[0]}\nThe last of max_restarts={self._spec.max_restarts} failed: {causes[-1]}",
            self._attempt.failures,
        )

    def _announce_restart(self, cause: str) -> None:
        text = f"Restart {self._restart_count} of {self._spec.max_restarts}: {cause}"
        if others := [r for r in self._owner.supervisor.ranks if r not in self._spec.ranks]:
            text += f"\nAll variables of {format_ranks(others)}, outside the job, are lost."
        self._observer.on_notice(text)
        self._observer.on_tick()

    def _replace_ranks(self, standby: Standby) -> None:
        """If no new ranks start, the survivors remain, with their variables."""
        old = self._owner.supervisor
        try:
            # A standby rank on a lost host may not have been reported yet.
            has_lost_host = any(e.lost_host for e in old.processes.get_rank_exits().values())
            new = None if has_lost_host else standby.take_supervisor(self._interrupts)
            standby.close()
            new = new or Supervisor(old.settings, old, False, self._interrupts)
        except BaseException:
            old.interrupt_busy_ranks(old.ranks, is_immediate=True)
            raise
        self._owner.replace_supervisor(new)
        self._runs.begin_attempt()

    def _restore_inputs(self) -> str:
        """Returns the cause if a new rank has died, and otherwise ""."""
        supervisor = self._owner.supervisor
        with self._serve_inputs() as payloads:
            spec = JobSpec(restore_inputs, (payloads,), self._spec.ranks)
            job = supervisor.create_job(spec, self._context)
            try:
                supervisor.run_job(job)
            except CellError, ClusterError:
                if cause := self._describe_deaths(job):
                    return cause
                raise
        return ""

    @contextmanager
    def _serve_inputs(self) -> Iterator[dict[int, SerializedPayload]]:
        endpoint = self._owner.supervisor.processes.endpoint
        with ExitStack() as stack:
            yield {
                r: stack.enter_context(p.serve_payload(endpoint)) for r, p in self._inputs.items()
            }

    def _describe_deaths(self, job: Job) -> str:
        """Returns "" if the job's ranks and the cluster's other processes are alive."""
        if deaths := {rank: f for rank, f in job.failures.items() if is_rank_exit(f)}:
            details = {
                f"{f.traceback} ".replace(f"It {f.message}. ", "").strip() for f in deaths.values()
            }
            return "\n".join([f"{summarize_failures(deaths)}.", *sorted(details)]).rstrip()
        processes = self._owner.supervisor.processes
        exits = processes.describe_rank_exits()
        causes = (f"rank {rank} {exits[rank]}" for rank in job.ranks if rank in exits)
        return "; ".join(causes) or processes.describe_cluster_failure() or ""
