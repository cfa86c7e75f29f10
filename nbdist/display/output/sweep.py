"""What an observer shows in place of its ranks' output and plots, if its job is a sweep."""

import time
from collections.abc import Callable, Sequence

from nbdist.tracking.run import Run

from ..charts.data.trials import SweepTrials
from ..charts.sweep.summary import format_progress_text, format_sweep_text
from .trial_output import DisplayCallback, TrialOutput
lazy from ..charts.sweep.plot import SweepPlot

_PRINT_INTERVAL_SECONDS = 30


class SweepOutput:
    """Shows `trials` with `plot` or, without one, as a progress line and a final table.

    `write_lines` takes a stream's name and finished lines.
    """

    def __init__(
        self,
        trials: SweepTrials,
        plot: SweepPlot | None,
        write_lines: Callable[[str, Sequence[str]], None],
        show_display: DisplayCallback,
    ) -> None:
        self.trials, self._plot, self._write_lines = trials, plot, write_lines
        self.trial_output = TrialOutput(lambda lines: write_lines("stdout", lines), show_display)
        self._first_failure: list[str] | None = None
        """The lines that are yet to be written. None until a trial has failed."""
        self._next_print_time = time.monotonic() + _PRINT_INTERVAL_SECONDS

    def update_run(self, run: Run) -> None:
        self.trials.update_run(run)
        if run.sweep and run.status != "running":
            self.trial_output.finish_trial(run.sweep.number)
            if run.status == "failed" and self._first_failure is None:
                text = f"Trial {run.sweep.number} is the first that failed: {run.traceback}"
                self._first_failure = text.split("\n")

    def refresh_output(self, has_live_rows: bool) -> None:
        """Without live rows, as in a pipe, the progress is printed periodically."""
        self._write_first_failure()
        if self._plot:
            self._plot.refresh_widgets()
        elif not has_live_rows and time.monotonic() > self._next_print_time:
            self._next_print_time = time.monotonic() + _PRINT_INTERVAL_SECONDS
            self._write_lines("stderr", [format_progress_text(self.trials.progress)])

    def list_live_lines(self) -> list[str]:
        lines = self.trial_output.list_live_lines()
        return lines if self._plot else [*lines, format_progress_text(self.trials.progress)]

    def close(self) -> None:
        self._write_first_failure()
        self.trial_output.close()
        if self._plot:
            self._plot.show_final_state()
        else:
            self._write_lines("stdout", format_sweep_text(self.trials).split("\n"))

    def _write_first_failure(self) -> None:
        """Waits for a trial to finish, since a sweep whose first trials fail raises their error."""
        if self._first_failure and self.trials.progress.status_counts.get("finished"):
            self._write_lines("stderr", self._first_failure)
            self._first_failure = []
