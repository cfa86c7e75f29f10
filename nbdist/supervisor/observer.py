"""The interface through which a job's output and progress reach the display layer."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

lazy from nbdist.tracking.run import Run


class JobObserver(Protocol):
    """Receives the events of one job, on the thread that runs it."""

    def on_text(self, rank: int, stream_name: str, text: str, /) -> None:
        """`text` is a chunk of "stdout" or "stderr", which may end within a line."""

    def on_display(self, rank: int, message_type: str, content: dict[str, Any], /) -> None:
        """`rank` has published a Jupyter message with rich output."""

    def on_rank_finished(self, rank: int) -> None:
        """The job has ended on `rank`."""

    def on_notice(self, text: str) -> None:
        """`text` is a message from nbdist itself."""

    def on_run_updated(self, run: Run) -> None:
        """`run` has new points."""

    def on_tick(self) -> None:
        """Called several times a second while the job runs."""

    def flush_output(self) -> None:
        """Shows all output that has arrived, before a prompt."""

    def close(self) -> None:
        """The job has ended, successfully or not."""


class BackgroundJobObserver(JobObserver, Protocol):
    """The observer of a job that runs while the kernel executes other cells."""

    def on_background_finished(self, error: BaseException | None) -> None:
        """Shows how the job ended, since there is no caller to raise `error` to."""

    def on_wait(self) -> None:
        """The kernel is now waiting for the job."""


# The display layer's factories, which this layer must not import. `nbdist.bootstrap` sets them,
# so this module's imports must be lazy. They take `plot` and the job's ranks.
create_observer: Callable[[bool, Sequence[int]], JobObserver]
create_background_observer: Callable[
    [bool, Sequence[int], Callable[[], None]], BackgroundJobObserver
]
"""Its third argument interrupts the job."""
