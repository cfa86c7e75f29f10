"""Holds events for a client that is absent or slow, in bounded memory."""

from collections import Counter, deque
from collections.abc import Hashable
from dataclasses import dataclass

from nbdist.protocol.jobs import PROGRESS_BAR_TYPE
from nbdist.protocol.profiles import PROFILE_TYPE
from nbdist.protocol.service import (
    DisplayPublished,
    Event,
    NoticePosted,
    RunUpdated,
    TextPrinted,
    TextWritten,
)
from nbdist.protocol.sweeps import SWEEP_TYPE

_ENTRY_OVERHEAD = 200  # the memory of an event's objects, in characters
_HEAD_FRACTION = 0.2


@dataclass(eq=False)
class _Entry:
    event: Event
    key: Hashable | None
    size: int


class EventLog:
    """Keeps the first and the last output, and all other events. Not thread-safe.

    An update of a progress bar, a display, a sweep or a run replaces the previous update of it.

    Args:
        max_size: The approximate limit on the characters of output.
    """

    def __init__(self, max_size: int) -> None:
        self._max_tail_size = max_size * (1 - _HEAD_FRACTION)
        self._remaining_head_size = max_size * _HEAD_FRACTION
        self._head: list[_Entry] = []
        self._tail: deque[_Entry] = deque()
        self._tail_size = 0
        self._replaceable_entries: dict[Hashable, _Entry] = {}
        self._dropped_sizes: Counter[str] = Counter()
        """By request id."""

    def __bool__(self) -> bool:
        return bool(self._head or self._tail)

    def add_event(self, event: Event) -> None:
        key = _get_update_key(event)
        entry = _Entry(event, key, _measure_output(event))
        if key and _is_bar(event, is_closed=True):
            # A bar is shown only if it opens before it closes, and its id may be used again.
            self._replaceable_entries.pop(key, None)
        elif key and (previous := self._replaceable_entries.get(key)):
            self._tail_size += entry.size - previous.size
            previous.event, previous.size = event, entry.size
            return
        elif key:
            self._replaceable_entries[key] = entry
        self._tail.append(entry)
        self._tail_size += entry.size
        self._shrink_tail()

    def list_events(self) -> list[Event]:
        """Returns the events in order, with a notice where output is missing."""
        notices = [
            NoticePosted(request_id, f"… about {size:,} characters of output were not retained.")
            for request_id, size in self._dropped_sizes.items()
        ]
        return [*(e.event for e in self._head), *notices, *(e.event for e in self._tail)]

    def _shrink_tail(self) -> None:
        for _ in range(len(self._tail) - 1):  # the newest event stays, whatever its size
            if self._tail_size <= self._max_tail_size:
                return
            entry = self._tail.popleft()
            is_replaceable = self._replaceable_entries.get(entry.key) is entry
            if is_replaceable and _is_bar(entry.event, is_closed=False):
                self._tail.insert(-1, entry)  # an outer loop's bar may not be redrawn for hours
                continue
            self._tail_size -= entry.size
            if not entry.size:
                self._head.append(entry)
                continue
            if is_replaceable:
                del self._replaceable_entries[entry.key]
            self._remaining_head_size -= entry.size
            if self._remaining_head_size >= 0:
                self._head.append(entry)
            else:
                self._dropped_sizes[entry.event.request_id] += entry.size - _ENTRY_OVERHEAD


def _measure_output(event: Event) -> int:
    """Returns 0 for an event that must not be dropped."""
    match event:
        case TextWritten() | TextPrinted() | NoticePosted():
            return _ENTRY_OVERHEAD + len(event.text)
        case DisplayPublished() if event.message_type not in (PROFILE_TYPE, SWEEP_TYPE):
            return _ENTRY_OVERHEAD + len(str(event.content))
    return 0


def _is_bar(event: Event, *, is_closed: bool) -> bool:
    return (
        isinstance(event, DisplayPublished)
        and event.message_type == PROGRESS_BAR_TYPE
        and event.content["is_closed"] == is_closed
    )


def _get_update_key(event: Event) -> Hashable | None:
    match event:
        case RunUpdated():
            return event.request_id, event.run_id
        case DisplayPublished() if event.message_type == PROGRESS_BAR_TYPE:
            return event.request_id, event.rank, event.content["id"]
        case DisplayPublished() if event.message_type == SWEEP_TYPE:
            return event.request_id, SWEEP_TYPE
        case DisplayPublished(message_type="update_display_data"):
            transient = event.content.get("transient") or {}
            return event.request_id, event.rank, transient.get("display_id")
    return None
