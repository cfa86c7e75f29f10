"""Decides which rank gets which variables in a restart that keeps all, and lists the rest."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from nbdist.engine.all_variables import (
    RestartPlan,
    export_planned_variables,
    restore_planned_variables,
)
from nbdist.engine.tasks import RESULT_KEY
from nbdist.engine.variable_survey import VariableReport, survey_variables
from nbdist.errors import CellError, ClusterError
from nbdist.protocol.service import JobSpec
from nbdist.serialization import SerializedPayload
from nbdist.serialization.bindings import RANK_SPECIFIC_INPUT
from nbdist.serialization.unpickling_errors import VariableUnpicklingError
from nbdist.service.interface import ClusterService
from nbdist.supervisor.launchers.settings import Settings
from nbdist.system.rank_format import format_ranks, group_ranks_by_value

from .submission import JobOptions, fetch_task_results, run_task
from .variables import parse_kept_names, select_endpoint, select_source_rank

type Reports = dict[int, dict[str, VariableReport]]
"""By idle rank and name."""
type UnpicklingErrors = dict[tuple[int, str], str]
"""By idle rank and name."""


@dataclass
class AllVariables:
    """The variables of a restart, which the old ranks serve until they stop."""

    plan: RestartPlan
    payloads: dict[int, SerializedPayload]
    notices: list[str]

    def create_restore_spec(self, size: int) -> JobSpec:
        return JobOptions().create_spec(size, restore_planned_variables, self.plan, self.payloads)

    def print_notices(self) -> None:
        for notice in self.notices:
            print(notice)


def restart_with_all_variables(
    service: ClusterService,
    keep: Sequence[str],
    new_settings: Settings,
    restart_ranks: Callable[[AllVariables | None], None],
) -> None:
    """Repeats `restart_ranks` without each variable that the new ranks fail to unpickle.

    A trial on the old ranks would need a copy of all data, and would repeat collective calls.
    """
    errors: UnpicklingErrors = {}
    while True:
        kept = _export_all_variables(service, keep, new_settings, errors)
        try:
            return restart_ranks(kept)
        except CellError as error:
            if not (kept and (new_errors := _parse_unpickling_errors(error, kept.plan))):
                raise
            errors |= new_errors


def _parse_unpickling_errors(error: CellError, plan: RestartPlan) -> UnpicklingErrors:
    return {
        (plan.get_origin(rank), name): f"unpickling raises {cause}"
        for rank, failure in error.failures.items()
        if failure.name == VariableUnpicklingError.__name__
        for name, _, cause in [failure.message.partition(": ")]
        if name in plan.names_by_rank[plan.get_origin(rank)]
    }


def _export_all_variables(
    service: ClusterService, keep: Sequence[str], new_settings: Settings, errors: UnpicklingErrors
) -> AllVariables | None:
    """Serializes the idle ranks' variables, except `errors`. New ranks also get those in `keep`.

    Returns None if all ranks are dead.
    """
    names, requested_sources = parse_kept_names(keep)
    ranks = service.get_idle_ranks()
    if not (ranks or keep or any(rank.state == "busy" for rank in service.get_rank_statuses())):
        print("No rank has survived, so no variable is kept.")
        return None
    source = select_source_rank(ranks, keep, requested_sources)
    new_ranks = [rank for rank in range(new_settings.size) if rank not in ranks]
    results = fetch_task_results(
        service, JobOptions(ranks), survey_variables, new_settings.size, bool(new_ranks), names
    )
    reports = {rank: result[RESULT_KEY] for rank, result in zip(ranks, results, strict=True)}
    for (rank, name), error in errors.items():
        if report := reports.get(rank, {}).get(name):
            report.error = error
    planner = _Planner(reports, source, new_ranks, service.settings.size, new_settings.size)
    plan = planner.create_plan(names, list(requested_sources))
    senders = [rank for rank in ranks if rank < plan.new_size or rank == source]
    endpoint = select_endpoint(service.settings, new_settings)
    payloads = run_task(service, JobOptions(ranks), export_planned_variables, plan, endpoint)
    return AllVariables(plan, dict(zip(senders, payloads, strict=True)), planner.list_notices(plan))


@dataclass
class _Planner:
    reports: Reports
    source: int
    new_ranks: list[int]
    old_size: int
    new_size: int

    def create_plan(self, kept_names: list[str], forced_names: list[str]) -> RestartPlan:
        """`kept_names` are those in `keep`, and `forced_names` those of them that have an @."""
        names = self._order_names()
        self._exclude_unrestorable_variables(names)
        self._require_trained_models()
        source_reports = self.reports[self.source]
        for name in kept_names:
            self._validate_kept_name(name, name in forced_names)
        if self.new_ranks:
            self._require_equal_models(forced_names)
        replicated = {
            name
            for name, report in source_reports.items()
            if name in kept_names or (report.is_replicated and self._is_known_equal(name))
        }
        own = {RANK_SPECIFIC_INPUT, *names} - replicated
        while dependent := {
            n for n in replicated - {*kept_names} if source_reports[n].inputs & own
        }:
            replicated -= dependent
            own |= dependent
        copied = [name for name in forced_names if not source_reports[name].has_training_state]
        pushed = [name for name in replicated if source_reports[name].is_pushed]
        return RestartPlan(
            new_size=self.new_size,
            source=self.source,
            names_by_rank={
                rank: [name for name in names if self._get_report(rank, name)]
                for rank in self.reports
            },
            new_ranks=self.new_ranks,
            replicated_names=sorted(replicated),
            pushed_names=pushed + copied,
            copied_names=copied,
        )

    def list_notices(self, plan: RestartPlan) -> list[str]:
        """Names every variable that a rank of the new world lacks, or that may be outdated."""
        notices = []
        for name in self._order_names():
            errors = {
                r: reports[name].error for r, reports in self.reports.items() if name in reports
            }
            notices += [
                f"Not kept on {format_ranks(ranks)}: {name} ({error})"
                for error, ranks in group_ranks_by_value(errors).items()
                if error
            ]
        own_names = {name for names in plan.names_by_rank.values() for name in names}
        if not (own_names := own_names - set(plan.replicated_names)):
            return notices
        if self.new_ranks:
            notices.append(
                f"Missing on the new {format_ranks(self.new_ranks)}, since they may differ by "
                f"rank: {_format_names(own_names)}. Run the cells that assign them again."
            )
        if removed_ranks := [rank for rank in self.reports if rank >= self.new_size]:
            notices.append(
                f"Discarded with {format_ranks(removed_ranks)}: the values there of "
                f"{_format_names(own_names)}."
            )
        if self.new_size != self.old_size:
            subject = "those" if self.new_ranks or removed_ranks else _format_names(own_names)
            notices.append(
                f"Assign again any of {subject} that was computed for {self.old_size} ranks, such "
                "as a shard of the data."
            )
        return notices

    def _get_report(self, rank: int, name: str) -> VariableReport | None:
        """None if `rank` lacks the variable, or cannot keep it."""
        report = self.reports[rank].get(name)
        return report if report and not report.error else None

    def _order_names(self) -> list[str]:
        """Those that all ranks have come first, so that the others add no collective call."""
        names = {name for reports in self.reports.values() for name in reports}
        return sorted(names, key=lambda n: (any(n not in r for r in self.reports.values()), n))

    def _exclude_unrestorable_variables(self, names: list[str]) -> None:
        """Gives an `error` to those that need a collective call which not all ranks can make."""
        restored_ids: dict[int, set[int]] = {rank: set() for rank in self.reports}
        for name in names:
            reports = {rank: r for rank in self.reports if (r := self._get_report(rank, name))}
            calls = {
                tuple(label for key, label in objects.items() if key not in restored_ids[rank])
                for rank in self.reports
                for objects in [reports[rank].collective_objects if rank in reports else {}]
            }
            for rank, report in reports.items():
                if report.is_sharded and len(reports) < self.old_size:
                    report.error = "some of its shards are lost; load a checkpoint"
                elif len(calls) > 1:
                    report.error = "the other ranks have no such DDP model, optimizer or group"
                else:
                    restored_ids[rank].update(report.collective_objects)

    def _require_trained_models(self) -> None:
        """Refuses a restart that would discard the only reference to trained weights."""
        reports = self.reports[self.source]
        kept_ids = {key for r in reports.values() if not r.error for key in r.model_ids}
        for name, report in reports.items():
            has_all_shards = len(self.reports) == self.old_size
            if (
                (report.error and has_all_shards)
                if report.is_sharded
                else report.model_ids - kept_ids
            ):
                raise ClusterError(
                    f"cannot keep {name}, which holds trained weights: {report.error}. Nothing was "
                    "restarted. In a cell with `--ranks "
                    f"{','.join(map(str, self.reports))}`, remove the cause, or assign the model "
                    f"or its state_dict() to another variable and delete {name}."
                )

    def _require_equal_models(self, forced_names: list[str]) -> None:
        """To list such a model as missing would have the user replace it by an untrained one."""
        if names := [
            name
            for name, report in self.reports[self.source].items()
            if report.is_replicated and report.model_ids and name not in forced_names
            if all(self._get_report(rank, name) for rank in self.reports)
            if not self._is_known_equal(name)
        ]:
            raise ClusterError(
                f"besides replicated weights, {', '.join(names)} has attributes that differ by "
                f"rank. To give the new ranks those of rank {self.source}, add `--keep "
                f"{','.join(f'{name}@{self.source}' for name in names)}`. Nothing was restarted."
            )

    def _is_known_equal(self, name: str) -> bool:
        """Whether the idle ranks give no evidence against it."""
        reports = [self._get_report(rank, name) for rank in self.reports]
        if len({r and (r.is_replicated, r.fingerprint) for r in reports}) > 1 or not reports[0]:
            return False
        fingerprint = reports[0].fingerprint
        return not (len(reports) == 1 and fingerprint and fingerprint.is_rank_specific)

    def _validate_kept_name(self, name: str, is_forced: bool) -> None:
        source, report = self.source, self.reports[self.source].get(name)
        if not report or report.error:
            reason = report.error if report else f"it is not defined on rank {source}"
        elif not is_forced and self.new_ranks and not self._is_known_equal(name):
            reason = f"it differs by rank. To use the value of rank {source}, keep {name}@{source}"
        elif is_forced and source >= self.new_size and not self.new_ranks:
            reason = f"rank {source} has no successor. Name a rank below {self.new_size}"
        elif report.has_training_state and not all(self._get_report(r, name) for r in self.reports):
            reason = "it refers to a model, and some idle ranks lack it. Use keep without keep_all"
        else:
            return
        raise ClusterError(f"cannot keep {name}: {reason}. Nothing was restarted.")


def _format_names(names: Iterable[str]) -> str:
    return ", ".join(sorted(names))
