"""One request in a supervisor process. It continues without the client that sent it."""

import pickle
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from queue import Empty, Queue
from typing import Any, TextIO

from nbdist.errors import NbdistError
from nbdist.protocol import service as messages
from nbdist.protocol.ranks import STREAM_NAMES
from nbdist.supervisor.job import POLL_SECONDS, JobContext
from nbdist.supervisor.prompts import create_prompt_error
from nbdist.system.interrupts import InterruptGuard
from nbdist.tracking.run import Run

from .event_log import EventLog
from .session import ClientSession

_MAX_RETAINED_CHARACTERS = 2_000_000

_current_operation: ContextVar[Operation | None] = ContextVar("operation", default=None)


class Operation:
    """A `JobObserver` that sends events to the current client, and retains them for the next.

    Args:
        request_id: The id by which clients refer to it.
        session: The client that requested it.
        info: Describes it to later clients. None if it is of no use to them.
    """

    def __init__(
        self, request_id: str, session: ClientSession, info: messages.JobInfo | None = None
    ) -> None:
        self.id = request_id
        self.info = info
        self.error: BaseException | None = None
        self.interrupts = InterruptGuard(redeliver=False)
        self.is_finished = threading.Event()
        self.answers: Queue[str | BaseException] = Queue()
        self._session = session
        self._log = EventLog(_MAX_RETAINED_CHARACTERS)
        self._lock = threading.RLock()
        self._runs: set[Run] = set()
        """They stay in memory until a client has shown them."""

    def run(
        self,
        function: Callable[[JobContext], Any],
        get_cluster_info: Callable[[], messages.ClusterInfo],
    ) -> None:
        """Calls `function`, and posts its result or exception as the `Outcome`."""
        value = error = None
        try:
            with _current_operation.set(self):
                value = function(JobContext(self, self.interrupts, self._read_answer))
        except BaseException as raised:
            error = _copy_error(raised)
        with self._lock:
            if self.info:
                self.info.end_time, self.info.has_succeeded = time.time(), not error
            self.error = error
            self.is_finished.set()
            self.post_event(messages.Outcome(self.id, value, error, get_cluster_info()))

    def transfer_to(self, session: ClientSession) -> messages.JobInfo | None:
        """Posts the retained events and all later ones to `session`, if there is an `info`."""
        with self._lock:
            if not self.info:
                return None
            self._session = session
            session.post_events(self._log.list_events())
            return replace(self.info)

    def post_event(self, event: messages.Event) -> None:
        with self._lock:
            self._log.add_event(event)
            self._session.post_events([event])

    def on_text(self, rank: int, stream_name: str, text: str) -> None:
        self.post_event(messages.TextWritten(self.id, rank, stream_name, text))

    def on_display(self, rank: int, message_type: str, content: dict[str, Any]) -> None:
        self.post_event(messages.DisplayPublished(self.id, rank, message_type, content))

    def on_rank_finished(self, rank: int) -> None:
        self.post_event(messages.RankFinished(self.id, rank))

    def on_notice(self, text: str) -> None:
        self.post_event(messages.NoticePosted(self.id, text))

    def on_run_updated(self, run: Run) -> None:
        self._runs.add(run)
        self.post_event(messages.RunUpdated(self.id, run.id))

    def on_tick(self) -> None:
        """The client has its own timer."""

    def flush_output(self) -> None:
        """The client flushes before it prompts."""

    def close(self) -> None:
        """The client closes its observer on the `Outcome`."""

    def _read_answer(self, prompt: str, should_cancel: Callable[[], bool]) -> str | BaseException:
        session, self.answers = self._session, Queue()
        session.post_events([messages.PromptOpened(self.id, prompt)])
        while not session.is_closed:
            if should_cancel() or self.interrupts.count:
                session.post_events([messages.PromptCancelled(self.id)])
                raise KeyboardInterrupt
            with suppress(Empty):
                if isinstance(answer := self.answers.get(timeout=POLL_SECONDS), KeyboardInterrupt):
                    raise answer
                return answer
        return create_prompt_error("its client has disconnected")


def redirect_printed_text() -> None:
    """Makes what an operation's thread prints an event of that operation."""
    for stream_name in STREAM_NAMES:
        setattr(sys, stream_name, _OperationStream(stream_name, getattr(sys, stream_name)))


class _OperationStream:
    def __init__(self, stream_name: str, original: TextIO) -> None:
        self._stream_name = stream_name
        self._original = original

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def write(self, text: str) -> int:
        if not (operation := _current_operation.get()):
            return self._original.write(text)
        operation.post_event(messages.TextPrinted(operation.id, self._stream_name, text))
        return len(text)


def _copy_error(error: BaseException) -> BaseException:
    """Returns an error that can be sent, and that keeps no frames alive."""
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        return NbdistError(f"the supervisor process raised {error!r}")
    return copy
