"""The `ClusterService` whose supervisor is in another process."""

import secrets
import sys
import time
import weakref
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import Empty
from typing import Any

from nbdist.compat.ipython import wait_for_shutdown_request
from nbdist.daemon.lifecycle import stop_daemon
from nbdist.daemon.registry import ClusterEntry
from nbdist.errors import DisconnectedError
from nbdist.protocol import service as messages
from nbdist.serialization import Endpoint, SerializedPayload
from nbdist.supervisor import observer as observers
from nbdist.supervisor.failures import Interrupt
from nbdist.supervisor.job import POLL_SECONDS, JobContext
from nbdist.supervisor.kernel_state import ReloadCursor
from nbdist.supervisor.launchers.settings import Settings
from nbdist.supervisor.observer import JobObserver
from nbdist.supervisor.prompts import read_answer
from nbdist.supervisor.status import RankStatus
from nbdist.system.interrupts import InterruptGuard
from nbdist.system.working_directory import require_working_directory
from nbdist.tracking.activity import Activity
from nbdist.tracking.detached.client import RunClient
from nbdist.tracking.detached.messages import RunReply, RunRequest
from nbdist.tracking.notices import show_notices

from .client_state import capture_client_state
from .connection import EventQueue, ServiceConnection
from .direct import DirectService
from .interface import InheritedJob, JobWaiter


class RemoteService:
    """The client of the detached cluster `entry`. It detaches when it is garbage-collected."""

    def __init__(self, entry: ClusterEntry) -> None:
        self.entry = entry
        self.is_running = True
        """Stays True after a disconnect, so that the next call raises `disconnect_reason`."""
        self._reload_cursor = ReloadCursor()
        self._connection = ServiceConnection(entry)
        # At exit, a background job's thread would report the disconnect as an error.
        weakref.finalize(self, self._connection.close).atexit = False
        self._runs = RunClient(partial(_exchange_runs, self._connection, self._reload_cursor))
        show_notices()

    @property
    def settings(self) -> Settings:
        settings: Settings = self._connection.cluster.settings
        return settings

    @property
    def endpoint(self) -> Endpoint:
        return self._connection.cluster.endpoint

    @property
    def disconnect_reason(self) -> str:
        """Why this client can no longer use the cluster, or ""."""
        return self._connection.disconnect_reason

    def submit_job(self, spec: messages.JobSpec, context: JobContext) -> JobWaiter:
        if spec.get_source:
            spec = replace(spec, get_source=partial(str, spec.get_source()))
            self._runs.prepare_job()
        state = capture_client_state(self._reload_cursor)
        request = messages.SubmitRequest(_generate_id(), spec, state)
        return partial(_wait_for_job, self._send_request(request, context), context.interrupts)

    def pop_inherited_jobs(self) -> list[InheritedJob]:
        jobs, self._connection.inherited_jobs = self._connection.inherited_jobs, []
        return [
            InheritedJob(info, partial(self._create_waiter, info.request_id, events))
            for info, events in jobs
        ]

    def restart(
        self, settings: Settings, restore_spec: messages.JobSpec | None, context: JobContext
    ) -> None:
        require_working_directory()
        state = capture_client_state(self._reload_cursor)
        request = messages.RestartRequest(_generate_id(), settings, restore_spec, state)
        with context.interrupts:
            self._send_request(request, context)()

    def stop(self) -> None:
        """After a takeover, raises `disconnect_reason` and leaves the cluster running."""
        if not self.is_running:
            return
        try:
            with InterruptGuard(redeliver=False) as interrupts:
                context = JobContext(observers.create_observer(False, []), interrupts)
                self._send_request(messages.StopRequest(_generate_id()), context)()
                self._runs.reclaim_runs()
        except DisconnectedError:
            if self._connection.is_taken_over:
                raise
        finally:
            self.detach()
        stop_daemon(self.entry)

    def detach(self) -> None:
        """Closes the connection, and leaves the cluster running."""
        self.is_running = False
        self._runs.synchronize_runs()
        self._connection.close()
        self._runs.synchronize_runs()  # which now waits until the mirrors are abandoned
        show_notices()

    def get_idle_ranks(self) -> list[int]:
        return self._call_method(DirectService.get_idle_ranks)

    def get_failed_ranks(self) -> list[int]:
        return self._call_method(DirectService.get_failed_ranks)

    def get_rank_statuses(self) -> list[RankStatus]:
        return self._call_method(DirectService.get_rank_statuses)

    def get_activity(self) -> dict[int, Activity]:
        return self._call_method(DirectService.get_activity)

    def fetch_busy_stacks(self) -> dict[int, str]:
        return self._call_method(DirectService.fetch_busy_stacks)

    def query_idle_rank(self, query: Callable[..., Any], *arguments: Any) -> Any:
        with suppress(DisconnectedError):  # completion and hints have nowhere to show an error
            return self._call_method(DirectService.query_idle_rank, query, *arguments)

    def release_payloads(self, ranks: Sequence[int]) -> None:
        with suppress(DisconnectedError):  # the supervisor process then releases them itself
            self._call_method(DirectService.release_payloads, ranks)

    def interrupt_busy_ranks(self, ranks: Collection[int]) -> None:
        self._call_method(DirectService.interrupt_busy_ranks, ranks)

    def _call_method[*Arguments, T](
        self, method: Callable[[DirectService, *Arguments], T], *arguments: *Arguments
    ) -> T:
        request = messages.CallRequest(_generate_id(), method, arguments)
        result: T = _fetch_result(self._connection, request)
        return result

    def _send_request(
        self, request: messages.ClientMessage, context: JobContext
    ) -> Callable[[], Any]:
        events = self._connection.send_request(request)
        return self._create_waiter(request.request_id, events, context)

    def _create_waiter(self, request_id: str, events: EventQueue, context: JobContext) -> JobWaiter:
        # Sent at once, since a script may exit right after `Cluster.interrupt`.
        notice = messages.InterruptNotice(request_id)
        context.interrupts.on_request = partial(self._connection.send_message, notice)
        return partial(self._follow_request, request_id, events, context)

    def _follow_request(self, request_id: str, events: EventQueue, context: JobContext) -> Any:
        """Shows the events of a request and forwards its interrupts, until its outcome."""
        try:
            outcome = self._wait_for_outcome(request_id, events, context)
            self._runs.synchronize_runs()
        finally:
            context.observer.close()
        show_notices()
        return _finish_request(self._connection, outcome)

    def _wait_for_outcome(
        self, request_id: str, events: EventQueue, context: JobContext
    ) -> messages.Outcome | None:
        forwarded_count = 0
        while True:
            signal_count = context.interrupts.signal_count
            if signal_count and not forwarded_count and wait_for_shutdown_request():
                self._runs.synchronize_runs()
                self._connection.close()
                return None
            for _ in range(signal_count - forwarded_count):
                self._connection.send_message(messages.InterruptNotice(request_id))
                forwarded_count += 1
            deadline = time.monotonic() + POLL_SECONDS
            while (remaining_seconds := deadline - time.monotonic()) > 0:
                try:
                    event = events.get(timeout=remaining_seconds)
                except Empty:
                    break
                if event is None or isinstance(event, messages.Outcome):
                    return event
                self._show_event(event, events, context.observer)
            context.observer.on_tick()
            show_notices()

    def _show_event(self, event: messages.Event, events: EventQueue, observer: JobObserver) -> None:
        match event:
            case messages.TextWritten():
                observer.on_text(event.rank, event.stream_name, event.text)
            case messages.DisplayPublished():
                observer.on_display(event.rank, event.message_type, event.content)
            case messages.RankFinished():
                observer.on_rank_finished(event.rank)
            case messages.RunUpdated():
                if run := self._runs.fetch_run(event.run_id):
                    observer.on_run_updated(run)
            case messages.NoticePosted():
                observer.on_notice(event.text)
            case messages.TextPrinted():
                print(event.text, end="", file=getattr(sys, event.stream_name), flush=True)
            case messages.PromptOpened():
                observer.flush_output()
                try:
                    answer = read_answer(event.prompt, lambda: not events.empty())
                except KeyboardInterrupt:
                    answer = KeyboardInterrupt()
                if events.empty():
                    self._connection.send_message(messages.PromptAnswer(event.request_id, answer))


def _wait_for_job(wait: JobWaiter, interrupts: InterruptGuard) -> list[SerializedPayload]:
    payloads = wait()
    if interrupts.signal_count:  # which reached the supervisor process after the job had ended
        raise Interrupt({}, "")
    return payloads


def _exchange_runs(
    connection: ServiceConnection, reload_cursor: ReloadCursor, request: RunRequest
) -> RunReply:
    """Not a method, since its thread must not keep a `RemoteService` from being collected."""
    state = capture_client_state(reload_cursor) if request.handover else None
    message = messages.RunExchangeRequest(_generate_id(), request, state)
    reply: RunReply = _fetch_result(connection, message)
    return reply


def _fetch_result(connection: ServiceConnection, request: messages.ClientMessage) -> Any:
    events = connection.send_request(request)
    outcomes = (event for event in iter(events.get, None) if isinstance(event, messages.Outcome))
    return _finish_request(connection, next(outcomes, None))


def _finish_request(connection: ServiceConnection, outcome: messages.Outcome | None) -> Any:
    if not outcome:
        raise DisconnectedError(connection.disconnect_reason)
    connection.send_message(messages.Acknowledgement(outcome.request_id))
    if outcome.error:
        raise outcome.error
    return outcome.value


def _generate_id() -> str:
    return secrets.token_hex(8)
