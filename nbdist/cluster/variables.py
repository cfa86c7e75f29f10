"""Decides which ranks supply the variables of a pull or a restart."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from nbdist.engine import variables as tasks
from nbdist.engine.tasks import Objects
from nbdist.errors import ClusterError
from nbdist.protocol.service import JobSpec
from nbdist.serialization import SerializedPayload
from nbdist.service.interface import ClusterService
from nbdist.supervisor.launchers.settings import Settings
from nbdist.system.environment import get_host_address
from nbdist.system.rank_format import format_ranks

from .pulled_objects import record_pulled_objects
from .reservations import Holder, ReservationTable
from .submission import JobOptions, fetch_task_results, run_task


@dataclass
class KeptVariables:
    """The variables of a restart, which the old ranks serve until they stop."""

    payloads: list[SerializedPayload]
    """One for each new rank, or one for all."""
    omitted_names: list[str] = field(default_factory=list)
    """The globals of kept functions that differ by rank, if there is one payload for all."""
    uncompared_names: list[str] = field(default_factory=list)
    """The variables that are copied from the only idle rank, and that may have differed by rank."""

    def create_restore_spec(self, size: int) -> JobSpec:
        """Returns the job that assigns the variables on `size` new ranks."""
        arguments = self.payloads, self.omitted_names
        return JobOptions().create_spec(size, tasks.restore_variables, *arguments)

    def print_notices(self) -> None:
        if self.omitted_names:
            print(
                f"Not kept, since they differ by rank: {', '.join(self.omitted_names)}. "
                "Kept functions use them, so assign them again."
            )
        if self.uncompared_names:
            print(
                f"Copied from the only idle rank to all ranks: {', '.join(self.uncompared_names)}. "
                "If one of them differed by rank, assign it again."
            )


def pull_variables(
    service: ClusterService,
    reservations: ReservationTable,
    options: JobOptions,
    names: Sequence[str],
) -> list[Objects]:
    """Returns the variables of each selected rank. All ranks help to gather sharded ones."""
    ranks = options.select_ranks(service.settings.size)
    has_all_ranks = len(ranks) == service.settings.size
    holder = Holder(lambda: f"a pull of {', '.join(names)}")
    with reservations.reserve_ranks(ranks, holder):
        results = fetch_task_results(service, options, tasks.pull_variables, names, has_all_ranks)
        sharded = {name for result in results for name in result.get(tasks.SHARDED_NAMES_KEY, ())}
        if sharded_names := [name for name in names if name in sharded]:
            reason = f"gathering the shards of {', '.join(sharded_names)} requires all ranks"
            all_ranks = range(service.settings.size)
            with reservations.reserve_ranks(all_ranks, replace(holder, reason=reason)):
                _require_all_shards(service, sharded_names)
                task, options = tasks.pull_sharded_variables, replace(options, ranks=None)
                results = fetch_task_results(service, options, task, names, sharded_names, ranks)
    for variables in results:
        record_pulled_objects(variables)
    return results


def export_variables(
    service: ClusterService, keep: Sequence[str], new_settings: Settings
) -> KeptVariables:
    """Serializes the variables in `keep`, each given as "name" or "name@rank", for a restart."""
    names, requested_sources = parse_kept_names(keep)
    ranks = service.get_idle_ranks()
    source: int | None = select_source_rank(ranks, keep, requested_sources)
    if not requested_sources and len(ranks) == service.settings.size == new_settings.size:
        source = None
    reports = fetch_task_results(
        service, JobOptions(ranks), tasks.inspect_variables, names, source is not None
    )
    sharded_names = [name for name in names if any(name in r["sharded"] for r in reports)]
    _require_all_shards(service, sharded_names)
    omitted_names, uncompared_names = [], []
    if source is None:
        # A name that no rank has is requested from all of them, to raise their NameError.
        defined = {name for report in reports for name in report["defined"]}
        names_by_rank = {
            rank: [name for name in names if name in report["defined"] or name not in defined]
            for rank, report in zip(ranks, reports, strict=True)
        }
    else:
        differing = _find_differing_names(reports, ranks.index(source)) - requested_sources.keys()
        if refused := [name for name in names if name in differing]:
            raise ClusterError(
                f"cannot keep {', '.join(refused)}: the ranks have their own values, which are "
                "restored only if all ranks are idle, their number is unchanged, and no name has "
                f"an @. To give all ranks the value of rank {source}, keep "
                f"{','.join(f'{name}@{source}' for name in refused)}. Nothing was restarted."
            )
        omitted_names = sorted(differing)
        if len(ranks) == 1 < service.settings.size:
            copied_names = reports[0]["fingerprints"].keys() - differing
            uncompared_names = sorted(copied_names - requested_sources.keys())
        names_by_rank = dict.fromkeys(ranks if sharded_names else (), sharded_names)
        names_by_rank[source] = names
    options = JobOptions(list(names_by_rank))
    endpoint = select_endpoint(service.settings, new_settings)
    payloads = run_task(service, options, tasks.export_variables, names_by_rank, source, endpoint)
    return KeptVariables(payloads, omitted_names, uncompared_names)


def select_source_rank(
    idle_ranks: list[int], keep: Sequence[str], requested_sources: dict[str, int]
) -> int:
    """Returns the rank whose variables are copied to others."""
    if not idle_ranks:
        raise ClusterError(
            f"{f'keep={list(keep)}' if keep else 'keep_all'} requires an idle rank, but all are "
            "busy or dead. Interrupt the busy ranks, or restart without keep."
        )
    source = next(iter(requested_sources.values()), idle_ranks[0])
    if source not in idle_ranks or set(requested_sources.values()) - {source}:
        raise ClusterError(
            f"keep={list(keep)} must name only one rank, out of the idle {format_ranks(idle_ranks)}"
        )
    return source


def select_endpoint(old_settings: Settings, new_settings: Settings) -> str | None:
    """A local cluster serves on Unix sockets, which ranks on other hosts cannot reach."""
    return get_host_address() if old_settings.is_local and not new_settings.is_local else None


def parse_kept_names(keep: Sequence[str]) -> tuple[list[str], dict[str, int]]:
    """Returns the distinct names, and the rank of each that has one."""
    names, sources = [], {}
    for item in keep:
        if not (match := re.fullmatch(r"\s*([^@\s]+)\s*(?:@\s*(\d+)\s*)?", item)):
            raise ValueError(f"keep takes names such as model or model@0, got {item!r}")
        names.append(match[1])
        if match[2]:
            sources[match[1]] = int(match[2])
    return list(dict.fromkeys(names)), sources


def _find_differing_names(reports: list[Objects], source_index: int) -> set[str]:
    """Compares the ranks' values. With only one rank to ask, the kind of value decides."""
    fingerprints = [report["fingerprints"] for report in reports]
    return {
        name
        for name, fingerprint in fingerprints[source_index].items()
        if any(other.get(name, fingerprint) != fingerprint for other in fingerprints)
        or (len(reports) == 1 and fingerprint.is_rank_specific)
    }


def _require_all_shards(service: ClusterService, sharded_names: list[str]) -> None:
    missing_ranks = sorted(set(range(service.settings.size)) - set(service.get_idle_ranks()))
    if sharded_names and missing_ranks:
        raise ClusterError(
            f"cannot gather {', '.join(sharded_names)}: shards are on {format_ranks(missing_ranks)}"
            " (busy or dead). Interrupt busy ranks, or restart and load a checkpoint."
        )
