"""The client's side of tracking on a detached cluster: keeps mirrors of its runs up to date."""

import atexit
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from queue import Empty, Queue

from nbdist.errors import ClusterError

from ..cluster_runs import ClusterRuns
from ..context import context
from ..notices import post_notice
from ..pending import flush_pending_points
from ..redaction import collect_api_keys, known_api_keys
from ..registry import registry
from ..run import Run, get_status_at_exit
from .abandoned_mirrors import abandoned_headers, create_mirror, follow_stored_runs
from .messages import Handover, RunReply, RunRequest
from .shared_run import DeferredPoints, SharedRun, replace_deferred_points

_POLL_INTERVAL_SECONDS = 0.25  # a live plot does not wait for it, since it fetches its run
_UPLOAD_TIMEOUT_SECONDS = 20  # exceeds the supervisor process's wait for an external logger


@dataclass
class _Task:
    """An exchange for the client's thread. `request` lacks what that thread collects."""

    request: RunRequest
    kernel_run: Run | None = None
    """To hand over."""
    is_done: threading.Event = field(default_factory=threading.Event)


class RunClient:
    """Holds the mirrors of one connection, and forwards what this process changes in them.

    One thread makes all exchanges, so that an interrupt cannot lose a reply.

    Args:
        exchange_updates: Calls that method of the connection's `RunSession`. It raises
            `ClusterError` once the connection has ended.
    """

    def __init__(self, exchange_updates: Callable[[RunRequest], RunReply]) -> None:
        self._exchange_updates = exchange_updates
        self._cluster = ClusterRuns()
        self._shared_runs: dict[str, SharedRun] = {}
        self._paths: Mapping[str, Path] = {}
        self._own_run: Run | None = None
        """The latest that this process has handed over."""
        self._handover: Handover | None = None
        """That of `_own_run`, until the supervisor process has confirmed it."""
        self._open_run: Run | None = None
        self._newest_run_id: str | None = None
        self._superseded_ids: set[str] = set()
        self._is_open_run_in_use = self._is_closed = False
        self._tasks: Queue[_Task] = Queue()
        self._apply_reply(exchange_updates(RunRequest(is_first=True)))
        if self._cluster.get_available_kernel_run():  # `start_run` came before the attach
            self._supersede_open_run()
        registry.mirrors.add(self)
        atexit.register(self._end_script_run)
        self._thread = threading.Thread(target=self._run_loop, name="nbdist mirror", daemon=True)
        self._thread.start()

    def list_runs(self) -> list[Run]:
        return [shared_run.run for shared_run in list(self._shared_runs.values())]

    def list_unsaved_runs(self) -> list[Run]:
        """Omits those that have ended and have a file, which may be in another store."""
        return [
            run
            for run in self.list_runs()
            if run.status == "running" or not ((path := self._paths.get(run.id)) and path.exists())
        ]

    def prepare_job(self) -> None:
        """Sends what a job with the user's code needs, including the run from `start_run`."""
        flush_pending_points(wait=True)
        self._run_task(_Task(RunRequest(), self._cluster.get_available_kernel_run()))

    def synchronize_runs(self) -> None:
        self._run_task(_Task(RunRequest()))

    def fetch_run(self, run_id: str) -> Run | None:
        """An up-to-date mirror of a run that the supervisor process has in memory."""
        mirror = registry.runs.get(run_id)
        self._run_task(_Task(RunRequest(required_ids=[] if mirror else [run_id])))
        return mirror or registry.runs.get(run_id)

    def flush_changes(self, timeout: float) -> None:
        """Has this process's changes saved, with the waits that its own writers would have."""
        if run := self._open_run:
            has_ended = run.status != "running" or run.id in self._superseded_ids
            task = _Task(RunRequest(save_timeout=timeout))
            self._run_task(task, timeout + _UPLOAD_TIMEOUT_SECONDS * has_ended)

    def leave_open_run_to_job(self) -> None:
        """If a job has the open run, makes that run end with the job, and deselects it."""
        if self._open_run and context.open_run is self._open_run:
            self.synchronize_runs()
            if self._is_open_run_in_use:
                self._supersede_open_run()

    def forget_run(self, run_id: str) -> None:
        """Makes both processes drop their copies of an ended run."""
        self._run_task(_Task(RunRequest(forgotten_ids=[run_id])))
        if self._own_run and self._own_run.id == run_id:
            self._own_run = None

    def reclaim_runs(self) -> None:
        """Once the ranks have stopped, makes this process the writer of its open run again."""
        self._run_task(_Task(RunRequest(is_last=True)))

    def _supersede_open_run(self) -> None:
        with registry.lock:
            if run := self._open_run:
                self._superseded_ids.add(run.id)
                if context.open_run is run:
                    context.select_runs(context.default_run, None)

    def _end_script_run(self) -> None:
        """A script's run ends with its last job. A kernel's stays open for the next client."""
        run = self._own_run
        if run and run is self._open_run and (status := get_status_at_exit(run)) != "killed":
            run.final_status = status
            self._supersede_open_run()

    def _run_task(self, task: _Task, timeout: float | None = None) -> None:
        self._tasks.put(task)
        if not self._is_closed and self._thread.is_alive():  # a fork lacks the thread
            task.is_done.wait(timeout)

    def _run_loop(self) -> None:
        task = _Task(RunRequest())
        try:
            while not task.request.is_last:
                task.is_done.set()
                try:
                    task = self._tasks.get(timeout=_POLL_INTERVAL_SECONDS)
                except Empty:
                    task = _Task(RunRequest())
                if any(isinstance(run.points, DeferredPoints) for run in self.list_runs()):
                    self._apply_reply(self._exchange_updates(RunRequest()))
                self._apply_reply(self._exchange_updates(self._create_request(task)))
        except ClusterError:
            if self._handover:
                self._acquire_own_run(self._handover)
        finally:
            self._abandon_mirrors()
            self._is_closed = True
            task.is_done.set()
            while not self._tasks.empty():
                self._tasks.get().is_done.set()

    def _create_request(self, task: _Task) -> RunRequest:
        if (run := task.kernel_run) and run is not self._own_run:
            self._cluster.claim_kernel_run(run)
            path, writer_states = registry.release_run(run)
            shared_run = self._shared_runs[run.id] = SharedRun(run, is_mirror=True)
            self._own_run, self._handover = run, Handover(shared_run.header, path, writer_states)
        flush_pending_points(wait=False)
        changes = (
            shared_run.read_changes()
            for shared_run in self._shared_runs.values()
            if shared_run.may_have_changes
        )
        return task.request._replace(
            changes=list(filter(None, changes)),
            handover=self._handover,
            superseded_ids=self._superseded_ids.copy(),
            api_keys=collect_api_keys(),
            experiment_keys=list(registry.call_handlers),
            reclaimed_id=self._own_run.id if self._own_run else None,
        )

    def _apply_reply(self, reply: RunReply) -> None:
        self._handover = None
        known_api_keys.update(reply.api_keys)
        for text, is_warning in reply.notices:
            post_notice(text, is_warning=is_warning)
        for header in reply.new_runs:
            self._shared_runs[header.id] = create_mirror(header, self.synchronize_runs)
        for changes in reply.changes:
            self._shared_runs[changes.run_id].apply_changes(changes)
        for shared_run in self._shared_runs.values():
            shared_run.confirm_changes()
        for call in reply.logger_calls:
            registry.call_handlers[call.key](call)
        runs = {run.id: run for run in self.list_runs()}
        self._shared_runs = {run_id: self._shared_runs[run_id] for run_id in reply.paths}
        self._paths, self._writer_pid = reply.paths, reply.writer_pid
        for run_id, path in reply.paths.items():
            runs[run_id].files.set_forwarding(path.with_suffix(""), self.synchronize_runs)
        with registry.lock:
            for header in reply.new_runs:
                self._cluster.add_mirror(runs[header.id])
            for changes in reply.changes:
                if "resume_time" in changes.fields:  # the ranks have resumed it
                    self._cluster.add_mirror(runs[changes.run_id])
            self._superseded_ids &= {run.id for run in runs.values() if run.status == "running"}
            if self._newest_run_id and not reply.newest_run_id:  # it has been deleted
                registry.forget_run(self._newest_run_id)
            if reply.newest_run_id and reply.newest_run_id != self._newest_run_id:
                registry.newest_run = runs[reply.newest_run_id]
            self._newest_run_id = reply.newest_run_id
            self._is_open_run_in_use = reply.is_open_run_in_use
            self._select_open_run(runs.get(reply.open_run_id or ""))
        if reply.handover:
            self._acquire_own_run(reply.handover)

    def _select_open_run(self, run: Run | None) -> None:
        self._open_run = run
        if context.open_run and context.open_run.status != "running":
            context.select_runs(context.default_run, None)
        is_selectable = run and run.status == "running" and run.id not in self._superseded_ids
        if is_selectable and not context.open_run:
            context.select_runs(context.default_run, run)

    def _acquire_own_run(self, handover: Handover) -> None:
        assert self._own_run
        self._shared_runs.pop(self._own_run.id, None)
        registry.acquire_run(self._own_run, handover.path, handover.writer_states)

    def _abandon_mirrors(self) -> None:
        """From now on, this process reads the cluster's open runs from the store."""
        atexit.unregister(self._end_script_run)
        registry.mirrors.discard(self)
        self._cluster.finish_started_runs()
        headers = {shared.run: shared.confirmed_header for shared in self._shared_runs.values()}
        runs, self._shared_runs, self._open_run = self.list_runs(), {}, None
        stale_runs = [
            run for run in runs if run.status == "running" or isinstance(run.points, DeferredPoints)
        ]
        with registry.lock:
            for run in stale_runs:
                registry.runs.pop(run.id, None)
                abandoned_headers[run] = headers[run]
                if isinstance(run.points, DeferredPoints):
                    replace_deferred_points(run)
                if registry.newest_run is run:
                    registry.newest_run = None
                if context.open_run is run:
                    context.select_runs(context.default_run, None)
                    post_notice(
                        f"nbdist: the connection to the cluster that writes the run {run.name!r} "
                        "has ended, so this process no longer logs to that run."
                    )
        follow_stored_runs({run: self._paths[run.id] for run in stale_runs}, self._writer_pid)
