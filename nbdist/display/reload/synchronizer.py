"""Sends the retained records to the pages that did not run their cells."""

import threading
from collections.abc import Mapping
from typing import Any

import anywidget

from ..bundles import read_bundle
from .record import CellRecord, Change


class Synchronizer:
    """Owns a widget that is never displayed, whose model edits the notebook's cells.

    A reloaded page asks the kernel for its widgets, and this one then asks for the records. A busy
    kernel answers neither request, so it opens a new widget and sends the records unrequested.
    The caller of `add_record` and `send_change` holds `lock`, which guards `records`.
    """

    def __init__(self, records: Mapping[str, CellRecord], lock: threading.RLock) -> None:
        self._records = records
        self._lock = lock
        self._widget: Any = None
        self._is_forwarding = False
        """Whether any page may depend on the changes."""

    def add_record(self, record: CellRecord) -> None:
        if not self._widget:
            self._open_widget()
        if self._is_forwarding:
            self._send_snapshot(record)

    def send_change(self, record: CellRecord, change: Change) -> None:
        record.revision += 1
        if self._is_forwarding or change["kind"] == "status":
            self._send_message(record, change)

    def notify_new_page(self) -> None:
        """Reaches a page that has connected, unless that page can ask for the records itself."""
        with self._lock:
            if not self._widget or any(record.is_executing for record in self._records.values()):
                self._open_widget()
                self._send_snapshots(session_id=None)

    def _open_widget(self) -> None:
        self._close_widget()
        self._widget = _SynchronizerWidget()
        self._widget.on_msg(self._handle_message)
        # A page that is still loading rejects the widget.
        self._widget.comm.on_close(lambda _: self._close_widget())

    def _close_widget(self) -> None:
        with self._lock:
            if widget := self._widget:
                self._widget = None
                widget.layout.close()
                widget.close()

    def _handle_message(self, _widget: Any, message: dict[str, Any], _buffers: Any) -> None:
        with self._lock:
            if message["kind"] == "revert":  # the page no longer receives its cells' outputs
                for old_record in self._records.values():
                    if old_record.session_id == message["session_id"]:
                        old_record.session_id = ""
            if message["kind"] in ("connect", "revert"):
                self._send_snapshots(message["session_id"])
            elif record := self._records.get(message["request_id"]):
                record.viewer_session_ids.add(message["session_id"])
                record.is_saved |= message["kind"] == "saved"

    def _send_snapshots(self, session_id: str | None) -> None:
        """Sends the records of the cells that the page with `session_id` did not run."""
        for record in self._records.values():
            if record.session_id != session_id:
                self._is_forwarding = True
                if record.is_retained:
                    self._send_snapshot(record)

    def _send_snapshot(self, record: CellRecord) -> None:
        # After a save, the user may have cleared the outputs on purpose.
        change: Change = {"kind": "adopt" if record.is_saved else "reset"}
        if record.has_late_updates or not record.is_saved:
            change["outputs"] = record.outputs
        self._send_message(record, change)

    def _send_message(self, record: CellRecord, change: Change) -> None:
        if self._widget:
            names = "request_id", "session_id", "cell_id", "execution_count", "revision"
            fields = {name: getattr(record, name) for name in names}
            self._widget.send(fields | {"is_finished": record.is_finished, "change": change})


class _SynchronizerWidget(anywidget.AnyWidget):
    _esm = read_bundle("synchronizer")
