"""Records the outputs of the running cell, and retains those of recent cells with long jobs."""

import sys
import threading
from functools import cache, cached_property
from typing import Any, cast

from nbdist.compat.ipython import (
    JupyterMessage,
    get_current_request,
    get_running_cell_number,
    get_running_kernel,
)
from nbdist.compat.kernel_messages import monitor_connections, observe_sent_messages

from .record import MAX_CHARACTERS, CellRecord, Change, JobMover
lazy from .synchronizer import Synchronizer  # a short cell does not import anywidget

_MAX_RETAINED_RECORDS = 20
# Successive delays after a page connects, since the kernel cannot know when it has loaded.
_NEW_PAGE_DELAYS_SECONDS = (2, 2, 4, 8, 16, 32)
_OUTPUT_MESSAGE_TYPES = {"stream", "display_data", "execute_result", "error", "clear_output"}
_MESSAGE_TYPES = {*_OUTPUT_MESSAGE_TYPES, "update_display_data", "status"}


class CellRecorder:
    """Observes the messages that `kernel` sends, so a record has all outputs of its cell."""

    def __init__(self, kernel: Any) -> None:
        self.running_record: CellRecord | None = None
        """That of the latest cell, unless its front end does not identify cells."""
        self._kernel = kernel
        self._records: dict[str, CellRecord] = {}
        """By request id, oldest first."""
        self._lock = threading.RLock()
        self._begin_cell()
        kernel.shell.events.register("pre_run_cell", self._begin_cell)
        observe_sent_messages(kernel, _MESSAGE_TYPES, self._apply_message)
        monitor_connections(
            kernel, _NEW_PAGE_DELAYS_SECONDS, lambda: self._synchronizer.notify_new_page()
        )

    @cached_property
    def _synchronizer(self) -> Synchronizer:
        # A cell and the connections' thread may both wait for its import, and must share one.
        synchronizer = Synchronizer(self._records, self._lock)
        return cast(Synchronizer, vars(self).setdefault("_synchronizer", synchronizer))

    def retain_record(self, record: CellRecord) -> None:
        """Keeps `record` after its cell has finished, and offers it to reloaded pages."""
        synchronizer = self._synchronizer  # its import must not hold the lock, which output needs
        with self._lock:
            if not record.is_retained:
                record.is_retained = True
                synchronizer.add_record(record)

    def finish_background_job(self, record: CellRecord, move_job: JobMover, failure: str) -> None:
        """`failure` is the job's traceback, or empty."""
        with self._lock:
            record.background_jobs = [job for job in record.background_jobs if job != move_job]
            record.failure = failure or record.failure
            self._send_changes(record, [{"kind": "status"}])

    def _begin_cell(self, _info: object = None) -> None:
        request = get_current_request(self._kernel)
        if not _get_cell_id(request):
            self.running_record = None
            return
        if self.running_record and self.running_record.request_id == request["header"]["msg_id"]:
            return  # a magic such as %%capture runs a nested cell
        record = CellRecord(request, get_running_cell_number(self._kernel.shell))
        with self._lock:
            notices = self._pop_failure_notices(request)
            replaced_records = [
                old for old in self._records.values() if old.cell_id == record.cell_id
            ]
            self._records[record.request_id] = self.running_record = record
        for old_record in replaced_records:
            for index, move_job in enumerate(old_record.background_jobs):
                move_job([] if index else list(old_record.outputs))
            old_record.background_jobs = []
        with self._lock:
            self._discard_records(replaced_records)
        for notice in notices:
            print(notice, file=sys.stderr, flush=True)

    def _pop_failure_notices(self, request: JupyterMessage) -> list[str]:
        """Describes the failures that the page which has sent `request` does not show."""
        notices = []
        for record in self._records.values():
            failure, record.failure = record.failure, ""
            record.is_deleted |= record.cell_id in request["metadata"].get("deletedCells", ())
            if failure and record.has_job and not record.is_shown_in(request["header"]["session"]):
                heading = f"Cell In[{record.execution_count}] failed; its output is missing:"
                notices.append(f"{heading}\n{failure}")
        return notices

    def _discard_records(self, replaced_records: list[CellRecord]) -> None:
        retained_count = character_count = 0
        for record in reversed(list(self._records.values())):
            if record is self.running_record or record.background_jobs:
                continue
            if record.is_retained:
                retained_count += 1
                character_count += record.character_count
            is_over_limit = (
                retained_count > _MAX_RETAINED_RECORDS or character_count > MAX_CHARACTERS
            )
            if is_over_limit or not record.is_retained or record in replaced_records:
                del self._records[record.request_id]

    def _apply_message(self, message: JupyterMessage) -> None:
        message_type, content = message["header"]["msg_type"], message["content"]
        with self._lock:
            record = self._records.get(message["parent_header"].get("msg_id", ""))
            if message_type == "update_display_data":  # which applies to all cells
                for record in self._records.values():
                    self._send_changes(record, record.update_display(content))
            elif record and message_type in _OUTPUT_MESSAGE_TYPES:
                self._send_changes(record, record.apply_message(message_type, content))
            elif record and content["execution_state"] == "idle":
                record.is_executing = False
                self._send_changes(record, [{"kind": "status"}])

    def _send_changes(self, record: CellRecord, changes: list[Change]) -> None:
        if record.is_retained:
            for change in changes:
                self._synchronizer.send_change(record, change)


class RecordedCell:
    """The cell that is running now. It does nothing if the front end does not identify cells."""

    def __init__(self) -> None:
        self._recorder = get_recorder()
        self._record = self._recorder.running_record if self._recorder else None
        if self._record:
            self._record.has_job = True

    def retain_outputs(self) -> None:
        if self._recorder and self._record:
            self._recorder.retain_record(self._record)

    def begin_background_job(self, move_job: JobMover) -> None:
        """`move_job` is called if the cell is run again, before its code."""
        if self._record:
            self._record.background_jobs.append(move_job)
            self.retain_outputs()

    def finish_background_job(self, move_job: JobMover, failure: str) -> None:
        if self._recorder and self._record:
            self._recorder.finish_background_job(self._record, move_job, failure)


def get_recorder() -> CellRecorder | None:
    """Starts recording if necessary. None unless the running cell's front end identifies cells."""
    kernel = get_running_kernel()
    has_cell_id = kernel and _get_cell_id(get_current_request(kernel))
    return _create_recorder(kernel) if has_cell_id else None


_create_recorder = cache(CellRecorder)


def _get_cell_id(request: JupyterMessage) -> str | None:
    cell_id: str | None = request.get("metadata", {}).get("cellId")
    return cell_id
