"""Keeps a job that runs on only some ranks from changing state that must be equal on all."""

from collections.abc import Callable, Iterable, Sequence

excluded_ranks: Sequence[int] = ()
"""The ranks that do not run the current job."""
_cleanups: dict[Callable[[], object], None] = {}


def begin_job(job_excluded_ranks: Sequence[int]) -> None:
    """Runs the cleanups of the previous job, latest first."""
    global excluded_ranks
    excluded_ranks = job_excluded_ranks
    while _cleanups:
        _cleanups.popitem()[0]()


def filter_job_ranks(ranks: Iterable[int]) -> tuple[int, ...]:
    """Returns those of `ranks` that run the current job."""
    return tuple(rank for rank in ranks if rank not in excluded_ranks)


def call_after_partial_job(cleanup: Callable[[], object]) -> None:
    """If the current job excludes some ranks, calls `cleanup` once before the next job."""
    if excluded_ranks:
        _cleanups[cleanup] = None
