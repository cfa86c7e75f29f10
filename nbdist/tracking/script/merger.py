"""Builds whole runs from the updates of a script's ranks, on the rank that writes them."""

import os
import weakref
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from .. import store
from ..activity import Activity
from ..agreement import EditResolver
from ..deltas import RunDelta, apply_delta
from ..registry import registry
from ..reopening import reopen_run
from ..run import Run, RunHeader, Status, combine_statuses
from ..system_series import sample_activity

_PREVIOUS_WRITER = -1  # stands for a rank, in the statuses of a run that was loaded


class RunUpdate(NamedTuple):
    """What is new in one rank's copy of a run."""

    delta: RunDelta
    activity: Activity | None
    source: str
    """Empty except in a run's first update."""


class RankMessage(NamedTuple):
    """What a rank sends to the writer."""

    rank: int
    updates: list[RunUpdate]
    exit_status: Status | None
    """How the script ended on this rank, which may have logged nothing."""
    activity: Activity | None = None
    """The totals of a rank that has no run, for the script's own run if another rank began it."""


class RunMerger:
    """Saves the merged runs in `directory`, or else in the current store. Not thread-safe.

    A run stays open until each of `awaited_ranks` has ended it or exited, with or without points.
    """

    def __init__(self, directory: Path | None = None, awaited_ranks: Iterable[int] = ()) -> None:
        self._awaited_ranks = set(awaited_ranks)
        self._directory = directory
        self._runs: weakref.WeakValueDictionary[str, Run] = weakref.WeakValueDictionary()
        """The saver holds a run until it has ended. A later update loads it again."""
        self._statuses: weakref.WeakKeyDictionary[Run, dict[int, Status]]
        self._statuses = weakref.WeakKeyDictionary()
        self._edit_resolvers: defaultdict[Run, EditResolver] = defaultdict(EditResolver)
        self._default_run: Run | None = None
        self._exit_statuses: set[Status] = set()

    def merge_message(self, message: RankMessage) -> None:
        for delta, activity, source in message.updates:
            run = self._runs.get(delta.header.id) or self._load_or_create_run(delta.header)
            if delta.header.resume_time > run.resume_time:
                self._reopen_run(run, delta.header)
            if source and (run.resume_time or not run.source):
                run.add_source(source)
            if activity:
                run.set_activity(message.rank, activity)
            apply_delta(run, delta._replace(header=delta.header._replace(status="running")))
            self._edit_resolvers[run].record_edits(run, message.rank, delta)
            if delta.header.resume_time == run.resume_time:
                self._statuses[run][message.rank] = delta.header.status
            self._update_status(run)
        if message.activity and self._default_run and self._default_run.status == "running":
            sample_activity(self._default_run, message.rank, message.activity)
        if message.exit_status:
            self._exit_statuses.add(message.exit_status)
            self._release_ranks({message.rank})
            if self._default_run:
                self._update_status(self._default_run)

    def list_running_ranks(self) -> list[int]:
        return [
            rank
            for statuses in self._statuses.values()
            for rank, status in statuses.items()
            if status == "running"
        ]

    def disconnect_ranks(self, own_rank: int) -> None:
        """Stops the other ranks from keeping a run open, since no more updates will come."""
        self._release_ranks({*self._awaited_ranks, *self.list_running_ranks()} - {own_rank})

    def _release_ranks(self, ranks: set[int]) -> None:
        self._awaited_ranks -= ranks
        for run, statuses in list(self._statuses.items()):
            for rank, status in statuses.items():
                if rank in ranks and status == "running":
                    statuses[rank] = "finished"
                    self._update_status(run)

    def _update_status(self, run: Run) -> None:
        if "running" not in self._statuses[run].values() and run in self._edit_resolvers:
            self._edit_resolvers.pop(run).resolve_conflicts()
        exit_statuses = self._exit_statuses if run is self._default_run else ()
        run.status = combine_statuses([*self._statuses[run].values(), *exit_statuses])
        registry.saver.track_run(run, store.get_run_path(run.id, self._directory))

    def _reopen_run(self, run: Run, header: RunHeader) -> None:
        if run is self._default_run:
            self._default_run = None
        self._statuses[run] = dict.fromkeys(self._awaited_ranks, "running")
        reopen_run(run, header, store.get_run_path(run.id, self._directory))
        registry.start_logger_writers(run)

    def _load_or_create_run(self, header: RunHeader) -> Run:
        if os.path.exists(path := store.get_run_path(header.id, self._directory)):
            run = store.load_run(path)
            self._statuses[run] = {_PREVIOUS_WRITER: run.status}
        else:
            run = Run.from_header(header._replace(status="running"))
            self._statuses[run] = dict.fromkeys(self._awaited_ranks, "running")
            registry.saver.track_run(run, path)  # first, since the loggers read its files there
            registry.start_logger_writers(run)
        if not header.spans_cells:
            self._default_run = run
        self._runs[run.id] = run
        return run
