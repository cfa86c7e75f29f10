"""Displays a job's output and metrics, in a notebook or a terminal.

- `output/`: text, progress bars, rich output and errors.
- `charts/`: plots, tables and the dashboard.
- `output_areas`: the notebook cells that both write to.
- `live_display`: a widget with a static fallback.
- `reload/`: brings cells up to date after a page reload.
- `bundles`: the widgets' JavaScript.
- `run_listing`, `run_watcher`: stored runs in a terminal.
- `formatting`, `text_columns`: numbers, durations, names and tables as text.
"""

from collections.abc import Callable, Sequence
from typing import Any

from nbdist.compat.ipython import get_running_kernel
from nbdist.protocol.sweeps import SweepProgress
from nbdist.supervisor.observer import BackgroundJobObserver, JobObserver
from nbdist.tracking import Run

from .output.terminal import TerminalObserver
lazy from .charts.dashboard.widget import Dashboard
lazy from .charts.data.trials import SweepTrials
lazy from .charts.sweep.plot import SweepPlot
lazy from .charts.sweep.summary import format_sweep_text
lazy from .output.background import NotebookBackgroundObserver, TerminalBackgroundObserver
lazy from .output.notebook import NotebookObserver
lazy from .output_areas import RunningCellArea


def create_observer(plot: bool, ranks: Sequence[int]) -> JobObserver:
    """Returns the observer that displays a job on `ranks` in this process's front end."""
    if not get_running_kernel():
        return TerminalObserver(plot, ranks)
    return NotebookObserver(plot, ranks, RunningCellArea())


def create_background_observer(
    plot: bool, ranks: Sequence[int], stop: Callable[[], None]
) -> BackgroundJobObserver:
    """Like `create_observer`, for a background job. In a notebook, a button calls `stop`."""
    if kernel := get_running_kernel():
        return NotebookBackgroundObserver(plot, ranks, kernel, stop)
    return TerminalBackgroundObserver(plot, ranks)


def display_sweep(progress: SweepProgress, runs: Sequence[Run]) -> None:
    """Shows what the cell that runs the sweep shows, without the trials' output."""
    trials = SweepTrials(progress, runs)
    if get_running_kernel():
        SweepPlot(trials, RunningCellArea()).show_final_state()
    else:
        print(format_sweep_text(trials))


def dashboard(*runs: Run) -> Any:
    """Creates a widget that compares runs.

    Args:
        *runs: The runs to choose from, lists of them, or sweeps. By default, all stored runs.

    Returns:
        The widget. Set the `value` of its controls to change the plot from code: `runs`,
        `metrics` and `ranks` (lists), `smoothing` (points), `log_scale`, `axis` ("Step" or "Time"),
        `group_by` (names of parameters, or True for all that differ but the seed) and `best`
        ("min" or "max" by metric). Its `figure` is the plot as a matplotlib figure.

    Example:
        >>> widget = nbdist.dashboard(nbdist.runs()[-3:])
        >>> widget.log_scale.value = True
    """
    return Dashboard(runs)
