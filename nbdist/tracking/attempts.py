"""A rank's side of a job that may be restarted: each attempt continues the same runs and steps."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from . import script
from .context import context, is_cluster_rank
from .lifecycle import get_logging_rank
from .pending import flush_pending_points
from .run import Run, RunHeader
from .series import LOGGED_KINDS, SeriesId

type LogPosition = dict[str, Any]
"""Plain data, for a checkpoint."""
type ResumeTimes = dict[tuple[str, SeriesId], float]
"""By run id and series, the time of the last point before the checkpoint that was loaded."""


@dataclass
class Attempt:
    """One execution of a job with `max_restarts`."""

    job_key: str
    """The same for all attempts of a job."""
    number: int
    """0 for the first."""
    started_runs: list[RunHeader]
    """From `start_run` in earlier attempts. This one removes each that it starts again."""
    initial_steps: dict[str, dict[SeriesId, float]] = field(default_factory=dict)
    """By the id of one of `started_runs`, its last steps from before the job."""
    resumed_points: dict[tuple[str, SeriesId], list[float]] = field(default_factory=dict)
    """By run id and series, the step and time of the last point before the loaded checkpoint."""
    unsent_resume_times: ResumeTimes = field(default_factory=dict)


current_attempt: Attempt | None = None
send_report: Callable[[], None] = lambda: None  # noqa: E731
"""Sends this rank's new points at once. The engine sets it."""
save_report: Callable[[float], None] = lambda _timeout: None  # noqa: E731
"""Like `send_report`, but waits at most that many seconds until they are in the store."""


def continue_started_run(new_run: Run) -> Run:
    """Returns the run that the same call of `start_run` began in an earlier attempt, or `new_run`.

    Calls are matched in order, except that runs before one with equal arguments are skipped.
    """
    if not (current_attempt and (headers := current_attempt.started_runs)):
        return new_run
    new = new_run.copy_header()
    index = next(
        (i for i, h in enumerate(headers) if (h.name, h.params) == (new.name, new.params)), 0
    )
    return _continue_run(current_attempt, index)


def continue_resumed_run(run_id: str) -> Run | None:
    """Returns the run with that id if an earlier attempt has resumed it."""
    if not current_attempt:
        return None
    run_ids = [header.id for header in current_attempt.started_runs]
    if run_id not in run_ids:
        return None
    run = _continue_run(current_attempt, run_ids.index(run_id))
    run.unsent_restart_ranks.append(get_logging_rank())
    return run


def _continue_run(attempt: Attempt, index: int) -> Run:
    header = attempt.started_runs[index]
    del attempt.started_runs[: index + 1]
    run = Run.from_header(header._replace(status="running", final_status="finished"))
    run.previous_steps = dict(attempt.initial_steps.get(run.id, {}))
    return run


def mark_steps_replaceable(run: Run, rank: int | None) -> None:
    """Calls `run.mark_steps_replaceable`, here and at the same point index in the writer."""
    flush_pending_points(wait=True)
    send_report()
    if relay := script.get_relay():
        relay.deliver_updates()
    run.mark_steps_replaceable(rank)
    if relay or is_cluster_rank():
        run.unsent_restart_ranks.append(get_logging_rank())


def capture_log_position() -> LogPosition | None:
    """Returns where this rank's series end, or None outside a job with `max_restarts`.

    It sends their points first, since an attempt that resumes here does not log them again.
    """
    if not ((attempt := current_attempt) and (run := context.current_run)):
        return None
    flush_pending_points(wait=True)
    last_points = {
        (key[0], kind): run.get_raw_points(key, kind)[-3:-1].tolist()
        for key, kind in run.list_series_ids(LOGGED_KINDS)
    }
    for (run_id, (key, kind)), point in attempt.resumed_points.items():
        if run_id == run.id and (key, kind) in run.previous_steps:  # nothing was logged to it since
            last_points[key[0], kind] = point
    send_report()
    return {"job": attempt.job_key, "attempt": attempt.number, "run": run.id, "points": last_points}


def rewind_log(run_id: str, position: LogPosition | None) -> None:
    """After a checkpoint of the run `run_id` has been loaded, repeated steps replace its points."""
    run = context.current_run
    if position and current_attempt and position["job"] == current_attempt.job_key:
        resume_log_position(position)
    elif run and run.id == run_id:
        mark_steps_replaceable(run, get_logging_rank())


def resume_log_position(position: LogPosition | None) -> None:
    """Makes `log` continue from a result of `capture_log_position` in an earlier attempt.

    It does nothing for any other `position`, or if this attempt has already resumed that run.
    """
    attempt, run = current_attempt, context.current_run
    if not (position and attempt and run):
        return
    if (
        (position["job"], position["run"]) != (attempt.job_key, run.id)
        or position["attempt"] == attempt.number
        or any(run_id == run.id for run_id, _ in attempt.resumed_points)
    ):
        return
    flush_pending_points(wait=True)
    send_report()  # the points so far repeat those from the job's start
    context.series_cache = {}
    for (name, kind), point in position["points"].items():
        series_id = (name, get_logging_rank()), kind
        attempt.resumed_points[run.id, series_id] = point
        run.previous_steps[series_id], attempt.unsent_resume_times[run.id, series_id] = point


def pop_resume_times() -> ResumeTimes:
    """Returns those that have not been sent yet. Any thread may call it."""
    times = current_attempt.unsent_resume_times if current_attempt else {}
    return {key: times.pop(key) for key in list(times)}
