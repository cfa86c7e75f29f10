"""Assigns the trials of a sweep to free ranks, and records how they end."""

import threading
import time
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nbdist.errors import CellError, ClusterError
from nbdist.protocol.search import TrialPruning
from nbdist.protocol.service import JobSpec
from nbdist.protocol.sweeps import SWEEP_TYPE, TRIAL_OUTPUT_TYPE, SweepPlan, TrialRequest
from nbdist.serialization import SerializedPayload
from nbdist.supervisor.failures import is_rank_exit
from nbdist.supervisor.job import JobContext
from nbdist.system.interrupts import InterruptGuard
from nbdist.system.rank_format import format_ranks
from nbdist.tracking import store
from nbdist.tracking.lifecycle import flush_runs
from nbdist.tracking.objective import BestSettingTracker
from nbdist.tracking.outcome import SweepPosition
from nbdist.tracking.registry import registry
from nbdist.tracking.run import Run, Status
from nbdist.tracking.trials import begin_trial_run, finish_trial_run

from ..interface import ClusterService
from ..loaded_code import release_loaded_code
from ..partitions import Partition, PartitionPool, QueuedObserver
from .early_failures import EarlyFailureDetector

_STOP_NOTICE = (
    "The sweep has stopped. nbdist.get_last_sweep() has its trials, and resume=True "
    "(--resume) runs only the rest."
)


class _Trial(NamedTuple):
    number: int
    params: dict[str, Any]
    run: Run


class _TrialObserver(QueuedObserver):
    """Labels a trial's output with its number."""

    def __init__(self, pool: PartitionPool, number: int, ranks: Sequence[int]) -> None:
        super().__init__(pool)
        self._number, self._ranks = number, ranks

    def on_text(self, rank: int, stream_name: str, text: str, /) -> None:
        if rank in self._ranks:
            self.on_display(rank, stream_name, text)
        else:  # a job also gets what other ranks have printed while idle
            super().on_text(rank, stream_name, text)

    def on_display(self, rank: int, message_type: str, content: Any, /) -> None:
        if rank in self._ranks:
            label = {"number": self._number, "rank": self._ranks.index(rank), "kind": message_type}
            message_type, content = TRIAL_OUTPUT_TYPE, label | {"content": content}
        super().on_display(rank, message_type, content)


class SweepScheduler:
    """Runs `spec` once for each trial of `plan`. Its one argument is a `TrialRequest`."""

    _pool: PartitionPool

    def __init__(
        self, service: ClusterService, spec: JobSpec, plan: SweepPlan, context: JobContext
    ) -> None:
        self._service, self._plan, self._context = service, plan, context
        self._spec = replace(spec, sweep=None, has_own_world=True)
        self._search = search = plan.search
        self._source = spec.get_source() if spec.get_source else ""
        numbers = [n for n in range(search.trial_count) if n not in plan.resumed_run_paths]
        self._lock = threading.Lock()
        self._queued_numbers = deque(numbers)
        self._open_trials: dict[int, _Trial] = {}
        """By number, those whose run has begun and has not ended."""
        self._returned_trials: deque[_Trial] = deque()
        """Open trials whose job could not start."""
        self._status_counts: Counter[str] = Counter()
        self._early_failures = EarlyFailureDetector(numbers, search.repeat_count)
        self._best_setting = search.objective and BestSettingTracker(
            search.objective, search.repeat_count
        )

    def run_trials(self) -> list[SerializedPayload]:
        """The sweep's `JobWaiter`. A trial's failure is in its run, and is usually not raised."""
        with self._context.interrupts, ExitStack() as stack:
            stack.callback(self._context.observer.close)
            self._pool = PartitionPool(
                self._service, self._spec.ranks, self._plan.ranks_per_trial, self._context
            )
            stack.callback(self._unload_code)
            self._publish_progress()
            stack.callback(lambda: self._publish_progress(end_time=time.time()))
            stack.callback(flush_runs)
            stack.callback(self._search.close)
            stack.callback(self._abandon_open_trials)
            self._restore_trials()
            try:
                self._pool.run_workers(self._run_next_trial)
            except KeyboardInterrupt:
                self._context.observer.on_notice(_STOP_NOTICE)
                raise
            except ClusterError:
                if self._queued_numbers or self._open_trials:  # else the last trial lost its ranks
                    raise
        return []

    def _unload_code(self) -> None:
        context = JobContext(self._pool.observer, InterruptGuard(redeliver=False))
        release_loaded_code(self._service, self._spec.ranks, context)

    def _restore_trials(self) -> None:
        runs = {
            number: registry.runs.get(path.stem) or store.load_run(path)
            for number, path in self._plan.resumed_run_paths.items()
        }
        if runs:
            self._search.replay_trials(runs)
        for number, run in runs.items():
            registry.runs[run.id] = run  # where a client's mirror is fetched from
            self._count_trial(number, run)
            self._context.observer.on_run_updated(run)

    def _run_next_trial(self, partition: Partition) -> bool:
        if not (trial := self._begin_next_trial()):
            return False
        self._announce_trial(trial)
        try:
            self._run_job(trial, partition)
        except CellError as error:
            self._end_trial(trial, "failed", str(error))
            if dead_ranks := [r for r, failure in error.failures.items() if is_rank_exit(failure)]:
                self._pool.observer.on_notice(
                    f"The cluster's {format_ranks(dead_ranks)} died in trial {trial.number}. "
                    "After the sweep, `%distributed restart --keep-all` starts new ranks."
                )
            with self._lock:
                self._early_failures.record_failure(trial.number, error)
        except ClusterError:
            if set(partition.ranks) <= set(self._service.get_idle_ranks()):
                raise
            self._returned_trials.append(trial)  # a rank has died since its previous job
        else:
            self._end_trial(trial, "pruned" if trial.run.final_status == "pruned" else "finished")
        return True

    def _begin_next_trial(self) -> _Trial | None:
        plan = self._plan
        with self._lock:  # also around the proposal, so that proposals are made in order
            if self._returned_trials:
                return self._returned_trials.popleft()
            if not self._queued_numbers:
                return None
            number = self._queued_numbers.popleft()
            params = self._search.propose_params(number)
            run = begin_trial_run(
                f"{plan.name} trial {number}",
                params,
                SweepPosition(plan.id, number),
                world_size=plan.ranks_per_trial,
                source=self._source,
                loggers=plan.loggers,
            )
            trial = self._open_trials[number] = _Trial(number, params, run)
        return trial

    def _run_job(self, trial: _Trial, partition: Partition) -> None:
        request: TrialRequest = self._spec.arguments[0]
        indices = self._search.get_choice_indices(trial.number)
        request = replace(
            request,
            params={name: value for name, value in trial.params.items() if name not in indices},
            choice_indices=indices,
            seed=compute_trial_seed(request.seed, trial.number),
        )
        spec = replace(self._spec, arguments=(request,), ranks=partition.ranks, trial_run=trial.run)
        if self._search.is_pruning:
            spec = replace(spec, pruning=TrialPruning(self._search, trial.number))
        partition.run_job(spec, _TrialObserver(self._pool, trial.number, partition.ranks))

    def _end_trial(self, trial: _Trial, status: Status, traceback: str = "") -> None:
        self._close_trial(trial, status, traceback)
        self._announce_trial(trial)
        self._search.record_trial(trial.number, trial.run)

    def _abandon_open_trials(self) -> None:
        for trial in list(self._open_trials.values()):
            self._close_trial(trial, "interrupted")
            self._context.observer.on_run_updated(trial.run)
            self._search.record_trial(trial.number, trial.run)

    def _close_trial(self, trial: _Trial, status: Status, traceback: str = "") -> None:
        finish_trial_run(trial.run, status, traceback=traceback)
        with self._lock:
            del self._open_trials[trial.number]
            self._count_trial(trial.number, trial.run)

    def _count_trial(self, number: int, run: Run) -> None:
        self._status_counts[run.status] += 1
        if run.status in ("finished", "pruned"):
            self._early_failures.record_success()
        if self._best_setting:
            self._best_setting.add_trial(number, run)

    def _announce_trial(self, trial: _Trial) -> None:
        self._pool.observer.on_run_updated(trial.run)
        self._pool.post_call(self._publish_progress)

    def _publish_progress(self, end_time: float | None = None) -> None:
        """Call it on the thread of `run_trials`."""
        with self._lock:
            best_runs = self._best_setting.best_runs if self._best_setting else []
            progress = replace(
                self._plan.create_progress(),
                status_counts=dict(self._status_counts),
                running_numbers=tuple(self._open_trials),
                best_run_ids=tuple(run.id for run in best_runs),
                end_time=end_time,
            )
        self._context.observer.on_display(self._spec.ranks[0], SWEEP_TYPE, {"progress": progress})


def compute_trial_seed(sweep_seed: int, number: int) -> int:
    """Returns 31 bits, which every library accepts, also after a rank's number is added."""
    return int(np.random.SeedSequence([sweep_seed, number]).generate_state(1)[0]) >> 1
