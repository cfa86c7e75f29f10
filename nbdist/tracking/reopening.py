"""The writer's side of `start_run(resume=...)`, in a kernel, a supervisor process or a script."""

from contextlib import suppress
from pathlib import Path

from nbdist.errors import NbdistError

from . import store
from .registry import registry
from .run import Run, RunHeader


def reopen_run(run: Run, header: RunHeader, path: Path) -> None:
    """Makes the ended `run` continue as `header`, for which its file at `path` has been claimed."""
    with suppress(NbdistError):  # the copy in memory replaces an unreadable file
        if (stored_run := store.load_run(path)).resume_time > run.resume_time:
            replace_content(run, stored_run)  # another process has continued it meanwhile
        run.upload_keys = stored_run.upload_keys
    run.traceback, run.final_status, run.status = "", "finished", "running"
    run.resume_time, run.spans_cells = header.resume_time, True
    run.logger_options = header.logger_options
    run.include_ranks(header.world_size)
    registry.saver.track_run(run, path)


def replace_content(run: Run, stored_run: Run) -> None:
    """Keeps the object `run`, which the user may hold."""
    registry.saver.release_run(run)
    vars(run).update(vars(stored_run))
