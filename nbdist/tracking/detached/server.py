"""The supervisor process's side of tracking: serves its runs to one client after another."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from ..cluster_runs import is_run_in_use
from ..context import context
from ..lifecycle import flush_runs, register_run
from ..loggers import loggers
from ..notices import hold_notices, pop_notices, post_notice
from ..redaction import collect_api_keys, known_api_keys
from ..registry import registry
from ..run import LoggerCall, Run
from .messages import Handover, RunReply, RunRequest
from .shared_run import SharedRun


class RunServer:
    """What outlasts a client's connection. Any thread may call its methods."""

    def __init__(self) -> None:
        self.running_job_count = 0
        """The calls of `track_job` that have not ended."""
        self._queued_job_count = 0
        self._next_run: Run | None = None
        """A client's run, which becomes the open one once no job is queued."""
        self._superseded_runs: set[Run] = set()
        self._orphaned_experiments: dict[str, Run] = {}
        """By key, unsaved runs that only carry calls to the experiments of a departed client."""
        hold_notices()

    def expect_job(self) -> None:
        """Keeps the open run for a queued job, whose client may exit before `confirm_job`."""
        with registry.lock:
            self._queued_job_count += 1

    def confirm_job(self) -> None:
        """A queued job has selected its run, so the client's later changes can take effect."""
        with registry.lock:
            self._queued_job_count -= 1
            needs_flush = self._switch_runs()
        if needs_flush:
            flush_runs()

    @contextmanager
    def track_job(self) -> Iterator[None]:
        """The context of all attempts of a job with the user's code."""
        with registry.lock:
            self.running_job_count += 1
        try:
            yield
        finally:
            with registry.lock:
                self.running_job_count -= 1
                needs_flush = not self._queued_job_count and self._switch_runs()
                while self._orphaned_experiments and not self.running_job_count:
                    self._orphaned_experiments.popitem()[1].status = "finished"
                    needs_flush = True
            if needs_flush:
                flush_runs()

    def get_open_run(self) -> Run | None:
        """The run that the next job logs to."""
        run = self._next_run or context.open_run
        return run if run and run.status == "running" and run not in self._superseded_runs else None

    def may_log_to(self, run: Run) -> bool:
        """Whether a job that is running or queued may log to `run`."""
        return bool(self._queued_job_count) or is_run_in_use(run)

    def replace_open_run(self, superseded_runs: Iterable[Run], next_run: Run | None) -> bool:
        """Takes effect once no job is queued. Returns whether a run has ended now."""
        self._superseded_runs.update(superseded_runs)
        if next_run:
            self._superseded_runs.update(filter(None, [self.get_open_run()]))
            self._next_run = next_run
        return not self._queued_job_count and self._switch_runs()

    def upload_orphaned_call(self, call: LoggerCall) -> None:
        """Continues an experiment whose process has disconnected, until the job ends."""
        if call.key not in self._orphaned_experiments:
            options = {call.logger: loggers[call.logger].create_resume_options(call.key)}
            run = self._orphaned_experiments[call.key] = Run(call.key, logger_options=options)
            registry.start_logger_writers(run)
            post_notice(
                f"The process that held the experiment {call.key} has disconnected, so the "
                "cluster uploads what the ranks log to it. If that process was killed, what it "
                "had not yet uploaded or archived is missing from the experiment."
            )
        self._orphaned_experiments[call.key].logger_calls.append(call)

    def _switch_runs(self) -> bool:
        """A superseded run stays open until the job that logs to it has ended."""
        unused_runs = {run for run in self._superseded_runs if not is_run_in_use(run)}
        ended_runs = [run for run in unused_runs if run.status == "running"]
        for run in ended_runs:
            run.status = run.final_status
            registry.saver.track_run(run)
        self._superseded_runs -= unused_runs
        if self._next_run and self._next_run.status == "running":
            register_run(self._next_run)
        self._next_run = None
        return bool(ended_runs)


class RunSession:
    """Answers the requests of one client's `RunClient`. A later session replaces it."""

    def __init__(self, server: RunServer) -> None:
        self._server = server
        self._is_closed = False
        self._shared_runs: dict[str, SharedRun] = {}
        self._changed_runs: list[Run] = []
        self._logger_calls: list[LoggerCall] = []
        self._call_handler: Callable[[LoggerCall], None] = self._logger_calls.append
        registry.saver.on_run_changed = self._changed_runs.append

    def exchange_updates(self, request: RunRequest) -> RunReply:
        known_api_keys.update(request.api_keys)
        with registry.lock:
            has_ended_run = self._apply_request(request)
        self._forget_runs(request.forgotten_ids)
        handover = self._release_runs(request.reclaimed_id) if request.is_last else None
        if has_ended_run or request.is_last:
            flush_runs()
        elif request.save_timeout is not None:
            flush_runs(request.save_timeout)
        with registry.lock:
            return self._create_reply(request, handover)

    def close(self) -> None:
        """Call it before the next session is created."""
        with registry.lock:
            self._is_closed, registry.saver.on_run_changed = True, None
            self._call_handler = self._server.upload_orphaned_call
            registry.call_handlers.update(dict.fromkeys(registry.call_handlers, self._call_handler))
            while self._logger_calls:
                self._call_handler(self._logger_calls.pop(0))

    def _apply_request(self, request: RunRequest) -> bool:
        """Returns whether a run has ended."""
        registry.call_handlers.update(dict.fromkeys(request.experiment_keys, self._call_handler))
        next_run, has_ended_run = None, False
        if request.handover:
            next_run = Run.from_header(request.handover.header)
            self._shared_runs[next_run.id] = SharedRun(next_run, is_mirror=False)
        for changes in request.changes:
            shared_run = self._shared_runs[changes.run_id]
            shared_run.apply_changes(changes)
            has_ended_run |= "status" in changes.fields
            if shared_run.run is not next_run:
                registry.saver.track_run(shared_run.run)
        if next_run and request.handover:
            registry.acquire_run(next_run, request.handover.path, request.handover.writer_states)
        superseded_runs = filter(None, map(registry.runs.get, request.superseded_ids))
        return self._server.replace_open_run(superseded_runs, next_run) or has_ended_run

    def _forget_runs(self, run_ids: Iterable[str]) -> None:
        for run_id in filter(None, [*run_ids, registry.forget_deleted_run()]):
            registry.forget_run(run_id)
            with registry.lock:
                self._shared_runs.pop(run_id, None)
                self._changed_runs[:] = [run for run in self._changed_runs if run.id != run_id]

    def _release_runs(self, reclaimed_id: str | None) -> Handover | None:
        """Ends the open runs, except the one that goes on in the client."""
        handover = None
        for run in registry.saver.list_unsaved_runs():
            if run.status == "running" and run.id == reclaimed_id:
                handover = Handover(run.copy_header(), *registry.release_run(run))
            elif run.status == "running":
                run.status = run.final_status
        return handover

    def _create_reply(self, request: RunRequest, handover: Handover | None) -> RunReply:
        open_run, newest_run = self._server.get_open_run(), registry.newest_run
        runs = {self._changed_runs.pop() for _ in range(len(self._changed_runs))}
        runs.update(registry.saver.list_unsaved_runs(), filter(None, [open_run, newest_run]))
        runs.update(filter(None, map(registry.runs.get, request.required_ids)))
        new_runs = [
            SharedRun(run, is_mirror=False) for run in runs if run.id not in self._shared_runs
        ]
        self._shared_runs |= {shared_run.run.id: shared_run for shared_run in new_runs}
        updated_runs = [
            shared_run
            for shared_run in self._shared_runs.values()
            if shared_run.run in runs or shared_run.may_have_changes
        ]
        changes = [] if request.is_first else [run.read_changes() for run in updated_runs]
        # A job's end may change any of its runs, but a sweep's end changes none of its trials'.
        kept_runs = self._shared_runs.values() if self._server.running_job_count else ()
        self._shared_runs = {
            shared_run.run.id: shared_run
            for shared_run in [*(each for each in kept_runs if not each.run.sweep), *updated_runs]
        }
        logger_calls = self._logger_calls.copy()
        self._logger_calls.clear()
        return RunReply(
            new_runs=[shared_run.header for shared_run in new_runs],
            changes=list(filter(None, changes)),
            paths={
                run_id: registry.saver.get_path(shared_run.run)
                for run_id, shared_run in self._shared_runs.items()
            },
            writer_pid=os.getpid(),
            notices=[] if self._is_closed else list(pop_notices()),
            open_run_id=open_run.id if open_run else None,
            newest_run_id=newest_run.id if newest_run else None,
            is_open_run_in_use=bool(open_run and self._server.may_log_to(open_run)),
            api_keys=collect_api_keys(),
            logger_calls=logger_calls,
            handover=handover,
        )
