"""A trial's run, which the scheduler begins and ends, and which the trial's code only adds to."""

from collections.abc import Mapping
from typing import Any

from nbdist.system.colors import remove_colors

from .context import context
from .lifecycle import register_run
from .locations import locate_store
from .loggers import parse_logger_options
from .outcome import SweepPosition
from .params import normalize_params
from .redaction import redact, redact_value
from .registry import registry
from .run import Run, Status, combine_statuses
from .run_params import RunParams


def begin_trial_run(
    name: str,
    params: Mapping[str, Any],
    position: SweepPosition,
    *,
    world_size: int,
    source: str = "",
    loggers: Mapping[str, Any] | None = None,
) -> Run:
    """Registers a run for `JobSpec.trial_run`. `loggers` are the keywords of `start_run`."""
    options = parse_logger_options(loggers or {})
    run = Run(name, sweep=position, store_location=locate_store(), logger_options=options)
    run.param_state = RunParams(redact_value(normalize_params(params)))
    run.include_ranks(world_size)
    run.add_source(source)
    with registry.lock:
        register_run(run)
        registry.saver.track_run(run)  # first, since the loggers read its files from the store
        registry.start_logger_writers(run)
    return run


def finish_trial_run(run: Run, status: Status, traceback: str = "") -> None:
    """Ends `run` without waiting for its save. A pruned one stays so, unless it has failed."""
    with registry.lock:
        run.traceback = redact(remove_colors(traceback))
        statuses = [status] if run.status == "running" else [status, run.status]
        run.status = run.final_status = combine_statuses(statuses)
        registry.saver.track_run(run)
    registry.close_logger_writers(run)


def get_trial_run() -> Run | None:
    """On a rank in a trial, its run. That is both the default run and the open one."""
    run = context.default_run
    return run if run and run.sweep else None
