"""Serves a `DirectService` to one client at a time, in a supervisor process."""

import socket
import threading
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from nbdist.engine import tasks
from nbdist.protocol import service as messages
from nbdist.serialization import SerializedPayload
from nbdist.supervisor import kernel_state
from nbdist.supervisor.job import POLL_SECONDS, JobContext
from nbdist.supervisor.launchers.settings import Settings
from nbdist.system.interrupts import InterruptGuard
from nbdist.system.rank_format import group_ranks_by_value
from nbdist.tracking.detached.messages import RunReply
from nbdist.tracking.detached.server import RunServer, RunSession
from nbdist.tracking.notices import redirect_held_notices

from .channel import Channel
from .client_state import adopt_client_state
from .direct import DirectService
from .interface import JOB_STOP_TIMEOUT_SECONDS
from .job_queue import JobQueue
from .operation import Operation, redirect_printed_text
from .session import ClientSession


class ClusterServer:
    """The `daemon.server.Service` of a detached cluster. Creating it starts the ranks."""

    def __init__(self, settings: Settings, startup_environment: dict[str, str]) -> None:
        kernel_state.startup_environment = startup_environment
        self._run_server = RunServer()
        self._service = DirectService(settings)
        self._session: ClientSession | None = None
        self._session_lock = threading.Lock()
        """Held for as long as a client is served."""
        self._operations: dict[str, Operation] = {}
        """By request id, until their outcome is acknowledged."""
        self._job_queue = JobQueue()
        self._submission_lock = threading.Lock()
        """Held from adopting a client's state until a job has captured it."""
        self._latest_transfers: dict[int, tuple[Operation, Callable[..., Any]] | None] = {}
        """By rank, the client's latest job and its task, if that job is internal."""
        redirect_printed_text()

    @property
    def size(self) -> int:
        return self._service.settings.size

    @property
    def is_running(self) -> bool:
        """Stays True while the client that stops the ranks waits for its outcome."""
        # The service is read last, since it is not running for a moment during a restart.
        return bool(self._session or self._list_unfinished()) or self._service.is_running

    @property
    def is_busy(self) -> bool:
        return any(operation.info for operation in self._list_unfinished()) or bool(
            self._service.supervisor.get_busy_ranks()
        )

    @property
    def unreported_failure(self) -> str:
        errors = [job.error for job in list(self._operations.values()) if job.info and job.error]
        return str(errors[-1]) if errors else ""

    def serve_connection(self, connection: socket.socket) -> None:
        with suppress(OSError):  # the client has gone
            request: messages.AttachRequest = Channel(connection).receive_message()
            self._evict_client(messages.TakeoverNotice(request.client_pid))
            try:
                self._serve_session(ClientSession(connection))
            finally:
                self._session_lock.release()

    def stop(self, notice_path: Path) -> None:
        if session := self._session:
            session.request_close()
        redirect_held_notices(notice_path)
        self._stop_ranks(None)

    def _evict_client(self, notice: messages.TakeoverNotice) -> None:
        """Returns with `_session_lock` held."""
        while True:
            if session := self._session:
                session.request_close(notice)
            if self._session_lock.acquire(timeout=POLL_SECONDS):
                return

    def _serve_session(self, session: ClientSession) -> None:
        self._session, self._run_session = session, RunSession(self._run_server)
        try:
            operations = list(self._operations.values())
            jobs = [info for operation in operations if (info := operation.transfer_to(session))]
            session.start_sending(messages.AttachReply(self._get_cluster_info(), jobs))
            while True:
                self._handle_message(session, session.channel.receive_message())
        finally:
            session.close()
            self._run_session.close()
            self._abandon_transfers(session)
            self._session = None

    def _handle_message(self, session: ClientSession, message: messages.ClientMessage) -> None:
        request_id = message.request_id
        operation = self._operations.get(request_id)
        match message:
            case messages.SubmitRequest(spec=spec):
                operation = Operation(request_id, session, _describe_job(request_id, spec))
                if spec.get_source:
                    self._run_server.expect_job()
                transfer = None if operation.info else (operation, spec.task)
                self._latest_transfers |= dict.fromkeys(spec.ranks, transfer)
                ranks = range(self.size) if spec.max_restarts else spec.ranks
                self._start_operation(operation, partial(self._run_job, message), ranks)
            case messages.RestartRequest():
                ranks = range(max(self.size, message.settings.size))
                info = messages.JobInfo(request_id, "restart", ranks, False, time.time())
                restart = partial(self._restart_ranks, message)
                self._start_operation(Operation(request_id, session, info), restart, ranks)
            case messages.StopRequest():
                self._start_operation(Operation(request_id, session), self._stop_ranks)
            case messages.CallRequest(method=method, arguments=arguments):
                operation = Operation(request_id, session)
                self._start_operation(operation, lambda _: method(self._service, *arguments))
            case messages.RunExchangeRequest():
                exchange = partial(_exchange_run_updates, self._run_session, message)
                self._start_operation(Operation(request_id, session), exchange)
            case messages.InterruptNotice() if operation:
                operation.interrupts.record_interrupt()
            case messages.PromptAnswer() if operation:
                operation.answers.put(message.answer)
            case messages.Acknowledgement():
                self._operations.pop(request_id, None)

    def _start_operation(
        self,
        operation: Operation,
        function: Callable[[JobContext], Any],
        ranks: Collection[int] = (),
    ) -> None:
        """Jobs on any of `ranks` run in order, so a new client's follow the previous client's."""
        self._operations[operation.id] = operation
        run = partial(operation.run, function, self._get_cluster_info)
        if ranks:
            self._job_queue.submit_function(ranks, run)
        else:
            threading.Thread(target=run, name="nbdist request", daemon=True).start()

    def _run_job(
        self, request: messages.SubmitRequest, context: JobContext
    ) -> list[SerializedPayload]:
        with ExitStack() as stack:
            with self._submission_lock, ExitStack() as submission:
                if request.spec.get_source:
                    submission.callback(self._run_server.confirm_job)
                    stack.enter_context(self._run_server.track_job())
                adopt_client_state(request.state)
                wait_for_job = self._service.submit_job(request.spec, context)
            return wait_for_job()

    def _restart_ranks(self, request: messages.RestartRequest, context: JobContext) -> None:
        adopt_client_state(request.state)
        self._service.restart(request.settings, request.restore_spec, context)

    def _stop_ranks(self, context: JobContext | None) -> None:
        interrupts = context.interrupts if context else InterruptGuard(redeliver=False)
        for operation in self._list_unfinished():
            if operation.interrupts is not interrupts:
                operation.interrupts.record_interrupt()
        self._job_queue.wait_until_empty(JOB_STOP_TIMEOUT_SECONDS)
        self._service.stop(interrupts)

    def _abandon_transfers(self, session: ClientSession) -> None:
        """Ends the pushes, pulls and debugger of a client that has left, and frees its objects."""
        transfers = {rank: entry for rank, entry in self._latest_transfers.items() if entry}
        self._latest_transfers = {}
        for (transfer, task), ranks in group_ranks_by_value(transfers).items():
            # An interrupted commit of a push would assign the variables on only some ranks.
            if task is not tasks.finish_push:
                transfer.interrupts.record_interrupt()
            if task is tasks.stage_variables or transfer.id in self._operations:
                discard = partial(self._discard_transfer, ranks)
                cleanup = partial(Operation("", session).run, discard, self._get_cluster_info)
                self._job_queue.submit_function(ranks, cleanup)
        for operation in list(self._operations.values()):
            if not operation.info and operation.is_finished.is_set():
                del self._operations[operation.id]

    def _discard_transfer(self, ranks: list[int], context: JobContext) -> None:
        """Any job also releases the payloads of the previous one."""
        if self._service.is_running and (
            ranks := sorted({*ranks} & {*self._service.get_idle_ranks()})
        ):
            spec = messages.JobSpec(tasks.finish_push, (False, []), ranks)
            self._service.submit_job(spec, context)()

    def _list_unfinished(self) -> list[Operation]:
        operations = list(self._operations.values())
        return [operation for operation in operations if not operation.is_finished.is_set()]

    def _get_cluster_info(self) -> messages.ClusterInfo:
        return messages.ClusterInfo(self._service.settings, self._service.endpoint)


def _exchange_run_updates(
    run_session: RunSession, request: messages.RunExchangeRequest, _: JobContext
) -> RunReply:
    if request.state:
        adopt_client_state(request.state)
    return run_session.exchange_updates(request.run_request)


def _describe_job(request_id: str, spec: messages.JobSpec) -> messages.JobInfo | None:
    """Returns None for an internal job."""
    if not spec.get_source:
        return None
    info = messages.JobInfo(request_id, spec.get_source(), spec.ranks, spec.plot, time.time())
    info.is_restartable = bool(spec.max_restarts)
    info.sweep = spec.sweep.create_progress() if spec.sweep else None
    return info
