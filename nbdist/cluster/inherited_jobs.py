"""Tells a client that has just attached what earlier clients have left on the ranks."""

import sys
import time
from collections.abc import Iterable

from nbdist.protocol.service import JobInfo
from nbdist.supervisor.status import RankStatus
from nbdist.system.rank_format import format_rank_statement, format_ranks, group_ranks_by_value

_MAX_SOURCE_LINES = 3
_MAX_LINE_CHARACTERS = 100


def print_job_heading(job: JobInfo) -> None:
    """Prints when `job` ran, and the start of its code."""
    source = job.source.removeprefix("# %%distributed\n")  # it only keeps the line numbers
    lines = [line[:_MAX_LINE_CHARACTERS] for line in source.splitlines() if line.strip()]
    if len(lines) > _MAX_SOURCE_LINES:
        lines[_MAX_SOURCE_LINES:] = ["…"]
    ranks, start = format_ranks(job.ranks), _format_time(job.start_time)
    if job.end_time is None:
        heading = f"Running on {ranks} since {start}; `%distributed wait` waits for it:"
    else:
        outcome = "Finished" if job.has_succeeded else "Failed"
        heading = f"{outcome} on {ranks} at {_format_time(job.end_time)}, started at {start}:"
    print(heading, *lines, sep="\n    ", flush=True)


def print_unavailable_ranks(statuses: Iterable[RankStatus]) -> None:
    """Names the ranks that are dead, or still in a job that nothing waits for."""
    states = {status.rank: status.state for status in statuses if status.state != "idle"}
    for state, ranks in group_ranks_by_value(states).items():
        if state == "busy":
            text = f"An earlier cell is still running on {format_ranks(ranks)}."
        else:
            text = format_rank_statement(ranks, "was lost" if state == "gone" else state)
            text = f"{text[0].upper()}{text[1:]}. `%distributed restart` starts new ranks."
        print(text, file=sys.stderr, flush=True)


def _format_time(timestamp: float) -> str:
    return time.strftime("%F %R", time.localtime(timestamp))
