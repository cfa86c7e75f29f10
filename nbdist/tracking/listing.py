"""Finds runs in the store and in this process's memory."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from nbdist.errors import NbdistError

from . import script, store
from .context import is_cluster_rank
from .registry import registry
from .run import Run
from .run_filter import RunFilter
from .run_list import RunList
from .store.follower import StoreFollower
from .store.reader import suspend_garbage_collection


def runs(
    *,
    name: str | None = None,
    status: str | Iterable[str] | None = None,
    params: Mapping[str, Any] | None = None,
    sweep: object = None,
) -> RunList:
    """Lists the runs in the store, and any that could not be saved.

    Args:
        name: A name, or a pattern with `*`, `?` and `[...]`. Case is ignored.
        status: One or several values of `Run.status`, such as "finished".
        params: Values that a run's parameters must include. A nested one is selected by a nested
            dict, or by a key such as "optimizer.lr".
        sweep: A sweep, or its id or a `run.sweep`, whose trials to list.

    Returns:
        A list of the matching runs, oldest first, which also has `find_best_run` and `to_pandas`.
        Their points are read on first use.

    Example:
        runs = nbdist.runs(name="resnet*", status="finished", params={"lr": 0.1})
        best = runs.find_best_run(minimize="val_loss")
    """
    run_filter = RunFilter(name, status, params, sweep)
    with suspend_garbage_collection():
        return RunList(filter(run_filter.match_run, _load_runs(list_run_ids())))


def last_run() -> Run | None:
    """Finds the newest run of this kernel or script, or else the newest in the store.

    Returns:
        That run, or None if there is none.

    Example:
        steps, losses = nbdist.last_run().series("loss")
    """
    registry.forget_deleted_run()
    if (run := registry.newest_run) and script.get_relay() and run.resume_time:
        return next(_load_runs([run.id]), run)
    return run or next(_load_runs(reversed(list_run_ids())), None)


def follow_runs(follower: StoreFollower) -> list[Run]:
    """Like `runs()`, but reads only the files that have changed since the previous call."""
    stored_runs = {run.id: run for run in follower.read_runs()}
    run_ids = sorted({*stored_runs, *(run.id for run in _list_unsaved_runs())})
    return [run for i in run_ids if (run := _select_copy(registry.runs.get(i), stored_runs.get(i)))]


def find_run(text: str) -> Run:
    """Resolves a number from `nbdist runs`, an id, a name or a unique part of an id.

    Of several runs with that name, it returns the newest.
    """
    text, run_ids = text.strip(), list_run_ids()
    number = text.removeprefix("#")
    if number.isdecimal() and 1 <= int(number) <= len(run_ids):
        matches = [run_ids[int(number) - 1]]
    elif text in run_ids:
        matches = [text]
    else:
        all_runs = list(_load_runs(run_ids))
        named = [run.id for run in all_runs if run.name == text] or [
            run.id for run in all_runs if run.name.strip().casefold() == text.casefold()
        ]
        # A short number that is out of range would match some id by accident.
        is_id_part = text and not (number.isdecimal() and len(number) < 6)
        matches = named[-1:] or [i for i in run_ids if is_id_part and text.lower() in i]
    if len(matches) == 1:
        return registry.runs.get(matches[0]) or store.load_run(store.get_run_path(matches[0]))
    if matches:
        raise NbdistError(
            f"{text!r} is part of {len(matches)} runs' ids, such as {matches[-2]} and "
            f"{matches[-1]}. Pass more of the id."
        )
    raise NbdistError(
        f"no run in {store.get_runs_directory()} has the number, id or name {text!r}. "
        "`nbdist runs` lists them."
    )


def list_run_ids() -> list[str]:
    """Oldest first."""
    return sorted({*store.list_run_ids(), *(run.id for run in _list_unsaved_runs())})


def _list_unsaved_runs() -> list[Run]:
    return [
        *registry.saver.list_unsaved_runs(),
        *(registry.runs.values() if is_cluster_rank() else ()),
        *(run for mirrors in list(registry.mirrors) for run in mirrors.list_unsaved_runs()),
    ]


def _load_runs(run_ids: Iterable[str]) -> Iterator[Run]:
    directory = store.get_runs_directory()
    for run_id in run_ids:
        own_run, stored_run = registry.runs.get(run_id), None
        try:
            if not (own_run and own_run.status == "running"):
                stored_run = store.load_run(store.get_run_path(run_id, directory))
        except NbdistError as error:
            if not own_run:
                warnings.warn(f"nbdist cannot read a run, and skips it. {error}", stacklevel=3)
        if run := _select_copy(own_run, stored_run):
            yield run


def _select_copy(own_run: Run | None, stored_run: Run | None) -> Run | None:
    """Prefers this process's copy, unless it has ended and lacks points from around a resume."""
    if not (own_run and stored_run) or own_run.status == "running":
        return own_run or stored_run
    is_partial = stored_run.resume_time and script.get_relay()
    return stored_run if is_partial or stored_run.resume_time > own_run.resume_time else own_run
