"""The supervisor's table of jobs: which rank is busy with which, and who receives each message."""

import threading
from pathlib import Path

from nbdist.errors import Failure
from nbdist.protocol.hosts import RankExit
from nbdist.protocol.jobs import DisplayOutput, JobReport, JobResult, RankMessage, TextOutput
from nbdist.protocol.pruning import ObjectiveReport, StopRequest
from nbdist.tracking.collector import RunCollector
from nbdist.tracking.notices import post_notice

from .failures import describe_death
from .job import Event, Job, JobProgress
from .output import OutputTracker


class JobRouter:
    """Posts each incoming message to its job. Any thread may call its methods.

    A job is attached while a thread waits for it. Output and results that belong to no attached
    job go to an attached job that includes their rank, or are buffered for the next.
    """

    def __init__(self, directory: Path, run_collector: RunCollector) -> None:
        self._directory = directory
        self._run_collector = run_collector
        self._output_tracker = OutputTracker(directory)
        self._lock = threading.Lock()
        self._attached_jobs: dict[int, Job] = {}
        self._job_id_by_busy_rank: dict[int, int] = {}
        self._buffered_events: list[Event] = []
        self._routing_failures: dict[int, Failure] = {}

    def get_busy_ranks(self) -> dict[int, int]:
        """Returns the job id of each rank whose result has not arrived."""
        return self._job_id_by_busy_rank.copy()

    def mark_ranks_busy(self, job: Job) -> None:
        with self._lock:
            self._job_id_by_busy_rank.update(dict.fromkeys(job.ranks, job.id))
            self._output_tracker.reset_idle_limit()

    def attach_job(self, job: Job) -> None:
        with self._lock:
            self._attached_jobs[job.id] = job
            for event in self._buffered_events:
                job.post_event(event)
            self._buffered_events.clear()

    def detach_job(self, job: Job) -> None:
        """Ranks that have not finished `job` stay busy."""
        with self._lock:
            del self._attached_jobs[job.id]
            for event in job.pop_unprocessed_events():
                if isinstance(event[1], TextOutput | DisplayOutput | JobResult):
                    self._post_event(None, event)

    def route_message(self, rank: int, message: RankMessage) -> None:
        """Never raises, since a silently dropped message could leave a job waiting."""
        if isinstance(message, JobResult) and message.final_report:
            self.route_message(rank, message.final_report)
        try:
            self._dispatch_message(rank, message)
        except Exception as error:
            self._record_routing_error(rank, error)

    def _record_routing_error(self, rank: int, error: Exception) -> None:
        """Makes `error` fail the cell that `rank` is running, or else shows it as a notice."""
        text = f"the kernel could not process the output or metrics of a rank: {error!r}"
        with self._lock:
            job = self._attached_jobs.get(self._job_id_by_busy_rank.get(rank, 0))
            if job and job.request.runs_user_code:
                self._routing_failures.setdefault(rank, Failure("NbdistError", text, text))
                return
        post_notice(f"nbdist: {text}")

    def _dispatch_message(self, rank: int, message: RankMessage) -> None:
        match message:
            case JobResult():
                with self._lock:
                    routing_failure = self._routing_failures.pop(rank, None)
                    message.failure = message.failure or routing_failure
                    self._job_id_by_busy_rank.pop(rank, None)
                    self._post_event(message.job_id, (rank, message))
            case JobReport():
                self._route_report(rank, message)
            case ObjectiveReport() | StopRequest():
                with self._lock:
                    if job := self._attached_jobs.get(message.job_id):
                        job.post_event((rank, message))
            case TextOutput() | DisplayOutput():
                with self._lock:
                    is_idle = not (rank in self._job_id_by_busy_rank or self._find_job(rank))
                    if output := self._output_tracker.filter_output(rank, message, is_idle):
                        self._post_event(self._job_id_by_busy_rank.get(rank), (rank, output))

    def route_rank_exit(self, job: Job, rank: int, rank_exit: RankExit) -> None:
        """Posts the undelivered output of the dead `rank`, and a failure if it ran `job`."""
        with self._lock:
            job_id = self._job_id_by_busy_rank.get(rank)
            if job_id != job.id and job_id in self._attached_jobs:
                return
            output = self._output_tracker.recover_output(rank, rank_exit)
            for message in output.messages:
                job.post_event((rank, message))
            if job_id != job.id:  # it died between jobs, or in one that was abandoned
                if output.error_text:
                    job.post_event((rank, TextOutput("stderr", output.error_text, 0)))
                return
            del self._job_id_by_busy_rank[rank]
            failure = describe_death(self._directory, rank, rank_exit, output.error_text)
            job.post_event((rank, JobResult(job.id, failure=failure)))

    def _route_report(self, rank: int, report: JobReport) -> None:
        """Merges the points immediately, since they may arrive while no job is attached."""
        updated_runs = self._run_collector.merge_update(rank, report.tracking)
        with self._lock:
            if job := self._attached_jobs.get(report.job_id):
                job.post_event((rank, JobProgress(updated_runs, report.tracking.job_activity)))

    def _find_job(self, rank: int) -> Job | None:
        return next((job for job in self._attached_jobs.values() if rank in job.ranks), None)

    def _post_event(self, job_id: int | None, event: Event) -> None:
        if job := self._attached_jobs.get(job_id or 0) or self._find_job(event[0]):
            job.post_event(event)
        else:
            self._buffered_events.append(event)
