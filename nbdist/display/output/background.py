"""Displays a `%%distributed --background` job, which runs while the kernel executes other cells."""

from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets

from nbdist.errors import DisconnectedError

from ..live_display import LiveDisplay
from ..output_areas import BackgroundCellArea, RunningCellArea
from .notebook import NotebookObserver
from .terminal import TerminalObserver

_DISCONNECTED_TEXT = "Started in the background. For its current state, run `%distributed status`."


class NotebookBackgroundObserver(NotebookObserver):
    """Writes to the cell that started the job, below a Stop button that calls `stop`."""

    _area: BackgroundCellArea

    def __init__(
        self, plot: bool, ranks: Sequence[int], kernel: Any, stop: Callable[[], None]
    ) -> None:
        super().__init__(plot, ranks, BackgroundCellArea(kernel))
        self._outcome_text = ""
        self._stop_button: Any = None
        if self._area.is_interactive:
            self._stop_button = ipywidgets.Button(
                description="Stop", icon="stop", tooltip="Interrupt the ranks"
            )
            self._stop_button.on_click(lambda _: stop())
        self._heading = LiveDisplay(
            self._area if self._stop_button else RunningCellArea(),
            self._stop_button,
            lambda: ({"text/plain": self._outcome_text}, {}),
            placeholder=_DISCONNECTED_TEXT if self._stop_button else "Running in the background.",
        )
        self._area.flush()

    def on_tick(self) -> None:
        super().on_tick()
        self._area.flush()

    def on_background_finished(self, error: BaseException | None) -> None:
        traceback = _format_traceback(error) if error else []
        self._write_lines("stderr", "", traceback)
        self._outcome_text = _describe_outcome(error)
        if self._stop_button:
            self._heading.update_fallback()
            self._heading.remove_widget()
        is_failure = not isinstance(error, DisconnectedError | KeyboardInterrupt)
        self._area.finish_job("\n".join(traceback) if is_failure else "")
        if button := self._stop_button:
            for widget in button.layout, button.style, button:
                widget.close()

    def on_wait(self) -> None:
        if self._stop_button:
            # A busy kernel does not process clicks. Interrupting the kernel stops the job instead.
            self._stop_button.disabled = True
        self._area.attach_to_running_cell()
        if self._outcome_text:  # a batch client accepts this update only while a cell runs
            self._heading.update_fallback()

    def _clear_area(self, wait: bool) -> None:
        super()._clear_area(wait)
        if self._stop_button:
            self._heading.restore_after_clear()


class TerminalBackgroundObserver(TerminalObserver):
    """Prints the job's output as it arrives, and then its outcome."""

    def on_background_finished(self, error: BaseException | None) -> None:
        traceback = _format_traceback(error) if error else []
        self._write_lines("stderr", "", [*traceback, _describe_outcome(error)])

    def on_wait(self) -> None:
        pass


def _format_traceback(error: BaseException) -> list[str]:
    """Uses `_render_traceback_`, IPython's protocol for custom tracebacks, if `error` has it."""
    return list(getattr(error, "_render_traceback_", lambda: [repr(error)])())


def _describe_outcome(error: BaseException | None) -> str:
    if isinstance(error, DisconnectedError):
        return "This client no longer follows the background cell."
    if isinstance(error, KeyboardInterrupt):
        return "The background cell was interrupted."
    return f"The background cell {'failed' if error else 'finished'}."
