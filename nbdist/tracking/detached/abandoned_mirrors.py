"""The mirrors that the user holds after a disconnect, until their runs end or a client attaches."""

import threading
import time
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path

import psutil

from nbdist.errors import NbdistError

from ..registry import registry
from ..run import Run, RunHeader
from ..run_params import compute_edits
from ..series import SERIES_KINDS
from ..store import load_run
from .shared_run import DeferredPoints, SharedRun

_POLL_INTERVAL_SECONDS = 1

abandoned_headers: weakref.WeakKeyDictionary[Run, RunHeader] = weakref.WeakKeyDictionary()
"""By abandoned mirror, the last header that its writer confirmed. `registry.lock` guards it."""


def create_mirror(header: RunHeader, fetch_points: Callable[[], None]) -> SharedRun:
    """Reuses an abandoned mirror of that run, whose edits since the disconnect are then sent."""
    new_run = Run.from_header(header)
    with registry.lock:
        run = next((run for run in abandoned_headers if run.id == header.id), new_run)
        confirmed = abandoned_headers.pop(run, None)
    for kind in SERIES_KINDS:
        new_run.set_series_table(kind, DeferredPoints(run, fetch_points, kind))
    if not confirmed:
        return SharedRun(run, is_mirror=True)
    current = run.copy_header()
    new_run.param_state = run.param_state  # the user may hold its dict
    run.param_state.apply_edits(compute_edits(current.params, header.params))
    vars(run).update(vars(new_run), _remaining_points={}, _series_index=(0, {}))
    shared_run = SharedRun(run, is_mirror=True)
    run.param_state.apply_edits(compute_edits(confirmed.params, current.params))
    if current.name != confirmed.name:
        run.name = current.name
    return shared_run


def follow_stored_runs(paths: Mapping[Run, Path], writer_pid: int) -> None:
    """Updates the runs now, and then from a thread, for as long as any is open and referenced."""
    open_runs = weakref.WeakKeyDictionary(paths)

    def update_runs() -> None:
        for run, path in list(open_runs.items()):
            _update_run(run, path, writer_pid)
            if run.status != "running" or run not in abandoned_headers:
                del open_runs[run]

    def poll_runs() -> None:
        while open_runs:
            time.sleep(_POLL_INTERVAL_SECONDS)
            update_runs()

    update_runs()
    threading.Thread(target=poll_runs, name="nbdist mirror", daemon=True).start()


def _update_run(run: Run, path: Path, writer_pid: int) -> None:
    try:
        if (stored_run := load_run(path)).status == "running":
            return
        with registry.lock:
            if run not in abandoned_headers:
                return
            for key, kind in stored_run.list_series_ids():
                points, table = stored_run.get_raw_points(key, kind), run.get_series_table(kind)
                # A killed writer may not have saved all that it sent.
                table[key] = max(points, table.get(key, points), key=len)
            run.restarts = run.restarts | stored_run.restarts
            run.artifacts.update(stored_run.artifacts)
            run.activity, run.status = stored_run.activity, stored_run.status
    except NbdistError:  # it has never been saved
        if run in abandoned_headers and not psutil.pid_exists(writer_pid):
            run.status = "killed"
