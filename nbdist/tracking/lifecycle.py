"""Begins and finishes this process's runs."""

import atexit
import sys
import threading
from contextlib import suppress
from pathlib import Path

from nbdist.collectives import rank, size, world
from nbdist.errors import NbdistError

from . import script
from .context import context
from .loggers import loggers
from .notices import show_notices
from .pending import flush_pending_points
from .registry import registry
from .run import Run, Status, generate_run_id, get_status_at_exit
from .saver import EXIT_FLUSH_TIMEOUT_SECONDS, FLUSH_TIMEOUT_SECONDS

_default_run_lock = threading.Lock()


def get_logging_rank() -> int:
    """A kernel logs as rank 0 of 1."""
    if placement := script.get_torchrun_placement():
        return placement[0]
    return 0 if world.join_forbidden_reason else rank()


def get_logging_world_size() -> int:
    if placement := script.get_torchrun_placement():
        return placement[1]
    return 1 if world.join_forbidden_reason else size()


def get_open_run() -> Run | None:
    """The run from `start_run`, until it ends."""
    return context.open_run


def ensure_current_run() -> Run:
    """The open run, or else that of the cell or script, which begins on first use."""
    if context.open_run:
        return context.open_run
    if context.is_fork:  # which may end with no exit handler, and so lose its points
        raise NbdistError(
            "this process is a fork, such as a DataLoader worker, and has no run to log to. "
            "Return the numbers to its parent, and log them there."
        )
    with _default_run_lock:
        run = context.default_run = context.default_run or _create_default_run()
        if run.id not in registry.runs:
            begin_run(run)
    return run


def register_run(run: Run) -> None:
    """Indexes `run`, and makes it the open run if it came from `start_run`."""
    with registry.lock:
        registry.add_run(run)
        if run.spans_cells:
            context.select_runs(context.default_run, run)


def begin_run(run: Run) -> None:
    """Registers a run that this process logs to, and connects it to its outputs."""
    register_run(run)
    if context.forward_run:
        context.forward_run(run)
        return
    if not (run.spans_cells and world.join_forbidden_reason):  # a kernel adds each cell that logs
        run.add_source(get_running_source())
    if relay := script.get_relay():
        relay.publish_run(run)
    else:
        registry.start_logger_writers(run)
        registry.saver.track_run(run)


def finish_run(run: Run | None, status: Status | None = None) -> None:
    """Ends `run`, if it is running, with `status` or its `final_status`, and flushes all runs."""
    flush_pending_points(wait=True)
    if run and run.status == "running":
        if run is context.logged_run and world.join_forbidden_reason:  # it ends before its cell
            run.add_source(get_running_source())
        run.status = status or run.final_status
    flush_runs()


def flush_runs(timeout: float = FLUSH_TIMEOUT_SECONDS) -> None:
    """Saves all runs for at most `timeout` seconds, and closes those that have ended."""
    with registry.lock:
        context.deselect_ended_runs()
    registry.flush_outputs(timeout)
    show_notices()


def record_active_logger_keys() -> None:
    """Gives the current run the keys of the external experiments that the user has started."""
    for logger in loggers.values():
        if key := logger.get_active_key():
            ensure_current_run().add_logger_key(get_logging_rank(), logger.name, key)


def get_running_source() -> str:
    """The text of the cell or script that is running."""
    if shell := "IPython" in sys.modules and sys.modules["IPython"].get_ipython():
        return str(shell.history_manager.input_hist_raw[-1])
    with suppress(AttributeError, OSError):  # as under `python -c`
        return Path(str(sys.modules["__main__"].__file__)).read_text(errors="replace")
    return ""


def _create_default_run() -> Run:
    run = Run(world_size=get_logging_world_size())
    if relay := script.get_relay():  # the ranks must agree on the id without a collective
        run.id = generate_run_id(*relay.launch_id)
    return run


@atexit.register
def _finish_runs_at_exit() -> None:
    flush_pending_points(wait=True)
    for run in registry.saver.list_unsaved_runs():
        # A script's merged run is not registered, and ends with its ranks.
        if run.status == "running" and registry.runs.get(run.id) is run:
            run.status = get_status_at_exit(run)
    flush_runs(EXIT_FLUSH_TIMEOUT_SECONDS)
