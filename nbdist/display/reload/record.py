"""The outputs of one execution of a cell, in the notebook format."""

from collections.abc import Callable
from typing import Any

from nbdist.compat.ipython import JupyterMessage

type Output = dict[str, Any]
type Change = dict[str, Any]
"""An edit of a cell's outputs; see `Change` in charts/frontend/src/entries/synchronizer.ts."""

MAX_CHARACTERS = 40_000_000  # above the limits of one job's output
_MAX_OUTPUTS = 5000
_MAX_STREAM_CHARACTERS = 1_000_000  # appending copies the text
_OVERFLOW_NOTICE = "… Earlier output was too large to keep for a reloaded page.\n"

type JobMover = Callable[[list[Output]], None]
"""Moves a background job to the running cell, and publishes the given outputs there."""


class CellRecord:
    """Applies the output messages of `request` as JupyterLab does, so that indices agree."""

    def __init__(self, request: JupyterMessage, execution_count: int) -> None:
        self.request_id: str = request["header"]["msg_id"]
        self.session_id: str = request["header"]["session"]
        """Identifies the page that ran the cell, which alone receives its output messages."""
        self.cell_id: str = request["metadata"]["cellId"]
        self.execution_count = execution_count
        self.outputs: list[Output] = []
        self.character_count = 0
        self.revision = 0
        """The number of changes that have been passed to the synchronizer."""
        self.is_executing = True
        self.background_jobs: list[JobMover] = []
        """One for each of the cell's background jobs that is running."""
        self.failure = ""
        """A traceback, until the next cell begins."""
        self.viewer_session_ids: set[str] = set()
        """The pages that have confirmed that they show the cell's ending."""
        self.has_job = False
        """Whether nbdist has displayed anything in the cell."""
        self.is_retained = False
        self.is_deleted = False
        self.is_saved = False
        """Whether a page has saved the notebook with this cell's ending."""
        self.has_late_updates = False
        """Whether a display was updated after the cell's ending, as a dashboard's image is."""
        self._is_clear_pending = False

    @property
    def is_finished(self) -> bool:
        return not self.is_executing and not self.background_jobs

    def is_shown_in(self, session_id: str) -> bool:
        """The page that ran the cell need not confirm it, which a queued cell would delay."""
        is_original_page = session_id == self.session_id and not self.is_deleted
        return is_original_page or self.is_saved or session_id in self.viewer_session_ids

    def apply_message(self, message_type: str, content: dict[str, Any]) -> list[Change]:
        """Applies any output message but a display's update."""
        if message_type == "clear_output":
            self._is_clear_pending = content["wait"]
            return [] if content["wait"] else [self._clear_outputs()]
        changes = [self._clear_outputs()] if self._is_clear_pending else []
        if self.character_count > MAX_CHARACTERS or len(self.outputs) >= _MAX_OUTPUTS:
            notice = {"output_type": "stream", "name": "stderr", "text": _OVERFLOW_NOTICE}
            changes += [self._clear_outputs(), self._add_output(notice)]
        if message_type == "error" and content["ename"] != "KeyboardInterrupt":
            self.failure = "\n".join(content["traceback"])
        return [*changes, self._add_output(content | {"output_type": message_type})]

    def update_display(self, content: dict[str, Any]) -> list[Change]:
        changes = []
        display_id = _get_display_id(content)
        for index, output in enumerate(self.outputs):
            if display_id and _get_display_id(output) == display_id:
                self.outputs[index] = new_output = content | {"output_type": "display_data"}
                self.character_count += _count_characters(new_output) - _count_characters(output)
                self.has_late_updates |= self.is_finished
                changes.append({"kind": "set", "index": index, "output": new_output})
        return changes

    def _clear_outputs(self) -> Change:
        self.outputs, self.character_count, self._is_clear_pending = [], 0, False
        return {"kind": "reset", "outputs": []}

    def _add_output(self, output: Output) -> Change:
        merged_output = output
        if "name" in output and self.outputs and self.outputs[-1].get("name") == output["name"]:
            last_output = self.outputs.pop()
            self.character_count -= _count_characters(last_output)
            text = last_output["text"] + output["text"]
            if len(text) > _MAX_STREAM_CHARACTERS:
                text = _OVERFLOW_NOTICE + text[-_MAX_STREAM_CHARACTERS // 2 :]
            merged_output = output | {"text": text}
        self.outputs.append(merged_output)
        self.character_count += _count_characters(merged_output)
        return {"kind": "add", "output": output}


def _get_display_id(output: Output) -> str | None:
    display_id: str | None = (output.get("transient") or {}).get("display_id")
    return display_id


def _count_characters(output: Output) -> int:
    values = output["data"].values() if "data" in output else [output.get("text", "")]
    return sum(len(value if isinstance(value, str | bytes) else str(value)) for value in values)
