"""A supervisor process's connection to one client, which can never block a job."""

import socket
import threading
from collections.abc import Iterable
from contextlib import closing, suppress

from nbdist.protocol.service import HEARTBEAT_SECONDS, AttachReply, Event, TakeoverNotice

from .channel import Channel
from .event_log import EventLog

_MAX_UNSENT_CHARACTERS = 1 << 26


class ClientSession:
    """Queues events, and sends them from a thread of its own."""

    def __init__(self, connection: socket.socket) -> None:
        # A duplicate, since a suspended client gets its last message long after a takeover.
        self.channel = Channel(connection.dup())
        self.is_closed = False
        self._takeover_notice: TakeoverNotice | None = None
        self._unsent_events = EventLog(_MAX_UNSENT_CHARACTERS)
        self._condition = threading.Condition()

    def start_sending(self, reply: AttachReply) -> None:
        threading.Thread(target=self._send_messages, args=[reply], daemon=True).start()

    def post_events(self, events: Iterable[Event]) -> None:
        with self._condition:
            for event in () if self.is_closed else events:
                self._unsent_events.add_event(event)
            self._condition.notify()

    def request_close(self, takeover_notice: TakeoverNotice | None = None) -> None:
        """The receiving thread handles the messages that have arrived, and then calls `close`."""
        self._takeover_notice = takeover_notice
        self.channel.stop_receiving()

    def close(self) -> None:
        with self._condition:
            self.is_closed = True
            self._pop_events()  # the next client gets them from the jobs' logs
            self._condition.notify()

    def _pop_events(self) -> list[Event]:
        log, self._unsent_events = self._unsent_events, EventLog(_MAX_UNSENT_CHARACTERS)
        return log.list_events()

    def _send_messages(self, reply: AttachReply) -> None:
        with suppress(OSError), closing(self.channel):
            self.channel.send_message(reply)
            while not self.is_closed:
                with self._condition:
                    self._condition.wait_for(
                        lambda: self._unsent_events or self.is_closed, HEARTBEAT_SECONDS
                    )
                    events = self._pop_events()
                self.channel.send_message(events)
            if self._takeover_notice:
                self.channel.send_message([self._takeover_notice])
