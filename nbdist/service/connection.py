"""A client's connection to a supervisor process. It sorts the events by request."""

import os
import threading
from contextlib import suppress
from queue import Queue

from nbdist.daemon.lifecycle import explain_lost_connection
from nbdist.daemon.registry import ClusterEntry
from nbdist.errors import DisconnectedError
from nbdist.protocol import service as messages
from nbdist.tracking.notices import post_notice

from .channel import Channel

_SILENCE_TIMEOUT_SECONDS = 20 * messages.HEARTBEAT_SECONDS

type EventQueue = Queue[messages.Event | None]
"""None marks the end of the connection."""


class ServiceConnection:
    """Attaches to the cluster `entry`, and takes it over from any other client.

    Attributes:
        cluster: As of the latest outcome.
        inherited_jobs: The jobs of earlier clients, with their events.
        disconnect_reason: Why the connection has ended, or "".
        is_taken_over: Whether that reason is another client.
    """

    def __init__(self, entry: ClusterEntry) -> None:
        self.disconnect_reason = ""
        self.is_taken_over = False
        self._entry = entry
        self._owner_pid = os.getpid()
        self._lock = threading.Lock()
        self._run_exchange_id = ""
        reply = self._attach_client()
        self.cluster = reply.cluster
        self._queues: dict[str, EventQueue] = {job.request_id: Queue() for job in reply.jobs}
        self.inherited_jobs = [(job, self._queues[job.request_id]) for job in reply.jobs]
        threading.Thread(target=self._receive_events, name="nbdist client", daemon=True).start()

    def send_request(self, request: messages.ClientMessage) -> EventQueue:
        """Returns the queue that receives the events of `request`."""
        events: EventQueue = Queue()
        if os.getpid() != self._owner_pid:
            raise DisconnectedError("a forked process cannot use its parent's detached cluster")
        with self._lock:
            if self.disconnect_reason:
                raise DisconnectedError(self.disconnect_reason)
            self._queues[request.request_id] = events
            if isinstance(request, messages.RunExchangeRequest):
                self._run_exchange_id = request.request_id
        self.send_message(request)
        return events

    def send_message(self, message: messages.ClientMessage) -> None:
        with suppress(OSError):  # the receiving thread finds the reason
            self._channel.send_message(message)

    def close(self) -> None:
        if os.getpid() == self._owner_pid:
            name = self._entry.name
            self._record_disconnect(
                f"this client has detached from {name!r}, whose ranks and jobs go on. "
                f"`%distributed attach {name}` follows them."
            )

    def _attach_client(self) -> messages.AttachReply:
        try:
            connection = self._entry.connect()
            connection.settimeout(_SILENCE_TIMEOUT_SECONDS)
            self._channel = Channel(connection)
            try:
                self._channel.send_message(messages.AttachRequest(self._owner_pid))
                reply: messages.AttachReply = self._channel.receive_message()
            except BaseException:
                self._channel.close()
                raise
        except OSError as error:
            raise DisconnectedError(self._explain_error(error)) from None
        return reply

    def _receive_events(self) -> None:
        try:
            reason = self._receive_until_takeover()
        except Exception as error:
            reason = self.disconnect_reason or self._explain_error(error)
        user_request_ids = self._queues.keys() - {self._run_exchange_id}
        if not (user_request_ids or self.disconnect_reason):  # otherwise a request raises it
            post_notice(f"nbdist: {reason}")
        self._record_disconnect(reason)

    def _receive_until_takeover(self) -> str:
        while True:
            for message in self._channel.receive_message():
                if isinstance(message, messages.TakeoverNotice):
                    self.is_taken_over = True
                    return (
                        f"another client (process {message.client_pid}) has taken over the cluster "
                        f"{self._entry.name!r}, whose ranks and jobs go on. "
                        f"`%distributed attach {self._entry.name}` takes it back."
                    )
                events = self._queues.get(message.request_id)
                if isinstance(message, messages.Outcome):
                    self.cluster = message.cluster
                    del self._queues[message.request_id]
                if events:  # a notice of dropped output may follow the outcome
                    events.put(message)

    def _record_disconnect(self, reason: str) -> None:
        with self._lock:
            self.disconnect_reason = self.disconnect_reason or reason
            for events in list(self._queues.values()):
                events.put(None)
        self._channel.close()

    def _explain_error(self, error: Exception) -> str:
        name = self._entry.name
        if isinstance(error, TimeoutError):
            return (
                f"the supervisor process of the cluster {name!r} has not responded for "
                f"{_SILENCE_TIMEOUT_SECONDS} s. `%distributed attach {name}` tries again, and "
                f"`nbdist stop {name}` ends it."
            )
        if isinstance(error, OSError):
            return explain_lost_connection(self._entry)
        return f"a message from the cluster {name!r} could not be read: {error!r}"
