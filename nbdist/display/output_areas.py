"""The output areas of notebook cells, and displays in them that can be updated."""

import sys
import threading
import uuid
from typing import Any, Protocol

from IPython.display import clear_output, publish_display_data

from nbdist.compat.ipython import (
    allows_stdin,
    get_current_request,
    get_running_kernel,
    publish_output,
)

from .reload.record import Output
from .reload.recorder import RecordedCell

type MimeBundle = dict[str, Any]


class OutputArea(Protocol):
    """The destination of one notebook cell's outputs."""

    is_interactive: bool
    """False for a batch client such as nbclient, which shows no widgets."""

    def retain_outputs(self) -> None:
        """Makes the cell's outputs, past and future, appear in a page that is reloaded."""

    def write_stream(self, stream_name: str, text: str) -> None:
        """Appends `text` to "stdout" or "stderr"."""

    def publish_display(
        self, data: MimeBundle, metadata: MimeBundle, display_id: str | None, is_update: bool
    ) -> None:
        """Appends rich output or, if `is_update`, replaces the one with `display_id`."""

    def clear_output(self, wait: bool) -> None:
        """Removes all outputs. With `wait`, the front end defers that until the next output."""


class RunningCellArea:
    """The running cell, written through `sys.stdout` and `display` so that `%%capture` works."""

    def __init__(self) -> None:
        kernel = get_running_kernel()
        self.is_interactive = bool(kernel) and allows_stdin(get_current_request(kernel))
        self._cell = RecordedCell()
        self._last_stream_name = ""

    def retain_outputs(self) -> None:
        self._cell.retain_outputs()

    def write_stream(self, stream_name: str, text: str) -> None:
        # The kernel buffers each stream separately, so a change of stream needs a flush. Otherwise
        # its flush timer keeps the messages within Jupyter's rate limit.
        if self._last_stream_name not in ("", stream_name):
            getattr(sys, self._last_stream_name).flush()
        self._last_stream_name = stream_name
        getattr(sys, stream_name).write(text)

    def publish_display(
        self, data: MimeBundle, metadata: MimeBundle, display_id: str | None, is_update: bool
    ) -> None:
        transient = {"display_id": display_id} if display_id else None
        publish_display_data(data, metadata, transient=transient, update=is_update)

    def clear_output(self, wait: bool) -> None:
        clear_output(wait)


class BackgroundCellArea:
    """The cell that created this object, also after that cell has finished.

    Outputs are buffered until `flush`. A batch client such as nbclient, recognised by its
    `allow_stdin=False`, ignores the outputs of finished cells. There they stay buffered until a
    later cell calls `attach_to_running_cell`. Running the cell again erases its outputs, so until
    `finish_job` they are then published again.
    """

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        request = get_current_request(kernel)
        self.is_interactive = allows_stdin(request)
        self._parent_request = request if self.is_interactive else None
        self._pending_messages: dict[object, tuple[str, dict[str, Any]]] = {}
        """Each message's type and content. An update's key is its display id; others are unique."""
        self._lock = threading.Lock()
        self._is_closed = False
        self._cell = RecordedCell()
        self._cell.begin_background_job(self._move_to_running_cell)

    def retain_outputs(self) -> None:
        self._cell.retain_outputs()

    def finish_job(self, failure: str) -> None:
        """Flushes the job's last outputs. `failure` is its traceback, or empty."""
        self.flush()
        with self._lock:
            self._is_closed = True
            self._cell.finish_background_job(self._move_to_running_cell, failure)

    def attach_to_running_cell(self) -> None:
        """Flushes, to the running cell if the outputs have no destination yet."""
        self._parent_request = self._parent_request or get_current_request(self._kernel)
        self.flush()

    def flush(self) -> None:
        with self._lock:
            if self._parent_request:
                messages, self._pending_messages = self._pending_messages, {}
                for message_type, content in messages.values():
                    publish_output(self._kernel, message_type, content, self._parent_request)

    def write_stream(self, stream_name: str, text: str) -> None:
        with self._lock:
            last_type, last_content = next(reversed(self._pending_messages.values()), ("", {}))
            if last_type == "stream" and last_content["name"] == stream_name:
                last_content["text"] += text
            else:
                self._pending_messages[object()] = "stream", {"name": stream_name, "text": text}

    def publish_display(
        self, data: MimeBundle, metadata: MimeBundle, display_id: str | None, is_update: bool
    ) -> None:
        transient = {"display_id": display_id} if display_id else {}
        content = {"data": data, "metadata": metadata, "transient": transient}
        with self._lock:
            if is_update:  # replaces a pending update of the same display
                self._pending_messages[display_id] = "update_display_data", content
            else:
                self._pending_messages[object()] = "display_data", content

    def clear_output(self, wait: bool) -> None:
        with self._lock:
            self._pending_messages = {object(): ("clear_output", {"wait": wait})}

    def _move_to_running_cell(self, outputs: list[Output]) -> None:
        with self._lock:
            self._cell = RecordedCell()
            self._parent_request = request = get_current_request(self._kernel)
            if not self._is_closed:
                self._cell.begin_background_job(self._move_to_running_cell)
            for content in map(dict, outputs):
                # An error is an earlier refusal to run the cell. The job's own is a stream.
                if (message_type := content.pop("output_type")) != "error":
                    publish_output(self._kernel, message_type, content, request)


class UpdatableDisplay:
    """One output: the first `set_data` appends it to the area, and later calls replace it."""

    def __init__(self, area: OutputArea) -> None:
        self._area = area
        self._display_id = uuid.uuid4().hex
        self._data: MimeBundle | None = None
        self._metadata: MimeBundle = {}

    @property
    def is_published(self) -> bool:
        return self._data is not None

    def set_data(self, data: MimeBundle, metadata: MimeBundle | None = None) -> None:
        if data != self._data:
            self._metadata = metadata or {}
            self._area.publish_display(data, self._metadata, self._display_id, self.is_published)
            self._data = data

    def set_text(self, text: str) -> None:
        """Empty `text` blanks a published output, but does not append a new one."""
        if text or self.is_published:
            self.set_data({"text/plain": text})

    def restore_after_clear(self) -> None:
        if self._data:
            self._area.publish_display(self._data, self._metadata, self._display_id, False)
