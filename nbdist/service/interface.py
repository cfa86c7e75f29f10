"""All that `nbdist.cluster` uses to run jobs on ranks, whichever process supervises them."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Protocol

from nbdist.protocol.service import JobInfo, JobSpec
from nbdist.serialization import Endpoint, SerializedPayload
from nbdist.supervisor.job import JobContext
from nbdist.supervisor.launchers.settings import Settings
from nbdist.supervisor.status import RankStatus
from nbdist.tracking.activity import Activity
lazy from nbdist.daemon.registry import ClusterEntry

STOPPED_MESSAGE = "this cluster has been stopped; start a new one"
JOB_STOP_TIMEOUT_SECONDS = 5
"""How long an interrupted job has to show how it ended, before its ranks are stopped."""

type JobWaiter = Callable[[], list[SerializedPayload]]
"""Calls a job's observer until the job ends, then returns or raises as `Supervisor.run_job`."""


class InheritedJob(NamedTuple):
    """A job of an earlier client, which is running or has not been reported."""

    info: JobInfo
    follow: Callable[[JobContext], JobWaiter]
    """Like `submit_job`. The waiter first shows the job's retained output."""


class ClusterService(Protocol):
    """A cluster, across restarts of its ranks."""

    @property
    def settings(self) -> Settings:
        """How the current ranks were launched."""

    @property
    def endpoint(self) -> Endpoint:
        """Where the client serves large payloads to the current ranks."""

    @property
    def is_running(self) -> bool:
        """True until `stop` is called."""

    @property
    def entry(self) -> ClusterEntry | None:
        """Identifies a detached cluster."""

    @property
    def disconnect_reason(self) -> str:
        """Why this client can no longer use a detached cluster, or ""."""

    def submit_job(self, spec: JobSpec, context: JobContext) -> JobWaiter:
        """Captures the client's state for a job. Some thread must then call the result, once."""

    def pop_inherited_jobs(self) -> list[InheritedJob]:
        """Returns each of them once, oldest first."""

    def restart(
        self, settings: Settings, restore_spec: JobSpec | None, context: JobContext
    ) -> None:
        """Starts new ranks, runs `restore_spec` on them, and only then stops the old ones."""

    def stop(self) -> None:
        """Stops the ranks, and ends the runs that they have left open."""

    def get_idle_ranks(self) -> list[int]:
        """Returns the live ranks that can accept a job."""

    def get_failed_ranks(self) -> list[int]:
        """Returns the ranks that caused the latest failure of a cell or function."""

    def get_rank_statuses(self) -> list[RankStatus]:
        """Returns each rank's status, without waiting for busy ranks."""

    def get_activity(self) -> dict[int, Activity]:
        """Returns each rank's activity in the latest cell or function, and in concurrent ones."""

    def fetch_busy_stacks(self) -> dict[int, str]:
        """Returns the formatted stack of each busy rank."""

    def query_idle_rank(self, query: Callable[..., Any], *arguments: Any) -> Any:
        """Returns the result of `query` on the first idle rank, or None if there is none."""

    def release_payloads(self, ranks: Sequence[int]) -> None:
        """Frees the results of the latest job on `ranks`."""

    def interrupt_busy_ranks(self, ranks: Collection[int]) -> None:
        """Interrupts each job that is running on any of `ranks`, without waiting for it."""
