"""Records what each sweep ran, and decides which earlier one `resume=True` continues."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from nbdist.errors import NbdistError
from nbdist.protocol.search import Search
from nbdist.tracking import listing, store
from nbdist.tracking.run import Run, generate_run_id

_KEPT_STATUSES = "finished", "pruned"


@dataclass
class SweepManifest:
    """What a sweep's results depend on, besides the parameters in its runs."""

    name: str
    options: dict[str, Any]
    code_digests: dict[str, str]
    """From `CodeDigester`."""
    id: str = field(default_factory=generate_run_id)

    def save_file(self) -> None:
        with suppress(OSError):  # the runs cannot be saved either, which their saver reports
            store.create_directory(directory := _get_manifest_directory())
            temporary_path = store.create_private_file(directory / f"{self.id}.tmp")
            temporary_path.write_text(json.dumps(asdict(self)))
            temporary_path.replace(temporary_path.with_suffix(".json"))


def resume_sweep(manifest: SweepManifest, search: Search) -> dict[int, Run]:
    """Gives `manifest` the id of the newest sweep that it can continue, and prints the decision.

    Args:
        manifest: That of the new sweep.
        search: That of the new sweep, which must have the kept runs' parameters.

    Returns:
        By number, the runs of the trials that need not run again.
    """
    reasons: list[str] = []
    for earlier, runs in _iterate_sweeps(manifest.name):
        statuses = {run.status for run in runs.values()}
        kept_runs = {n: run for n, run in sorted(runs.items()) if run.status in _KEPT_STATUSES}
        changed_code = _format_changed_keys(earlier.code_digests, manifest.code_digests)
        try:
            if changed_options := _format_changed_keys(earlier.options, manifest.options):
                raise ValueError(f"{changed_options} changed")
            if changed_code and (reasons or "failed" not in statuses):  # only the newest is fixed
                raise ValueError(f"{changed_code} changed")
            search.check_trials(kept_runs)
        except ValueError as error:
            if kept_runs:
                reasons.append(str(error))
            continue
        if "running" in statuses:
            raise NbdistError(
                f"the sweep {manifest.name!r} is still running, so it cannot be resumed. Wait for "
                "it or stop it. On a detached cluster, `%distributed attach` follows it."
            )
        if kept_runs:
            manifest.id = earlier.id
            _print_resumption(manifest.name, len(kept_runs), changed_code)
            return kept_runs
    reasons.append(f"{store.get_runs_directory()} has no completed trial of that name")
    print(f"The sweep {manifest.name!r} is not resumed, so all trials run: {reasons[0]}.")
    return {}


def find_sweep_runs(text: str) -> list[Run]:
    """Returns the trials of the newest sweep whose name or id is `text`, or [] if there is none."""
    sweeps = (runs for _, runs in _iterate_sweeps(text.strip()) if runs)
    return [run for _, run in sorted(next(sweeps, {}).items())]


def _print_resumption(name: str, kept_count: int, changed_code: str) -> None:
    print(f"Resuming the sweep {name!r}, which has completed {kept_count} of its trials.")
    if changed_code:
        print(
            f"Since they ran, {changed_code} changed. That is taken to be a fix for the failed "
            "trials. If it also affects the completed ones, run the sweep without resume."
        )


def _format_changed_keys(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    """Code that gains or loses a name has itself changed, unless it is a value in the space."""
    return ", ".join(key for key in sorted(old.keys() & new.keys()) if old[key] != new[key])


def _iterate_sweeps(name_or_id: str) -> Iterator[tuple[SweepManifest, dict[int, Run]]]:
    """Yields the matching sweeps, newest first, each with its runs by trial number."""
    runs_by_sweep: defaultdict[str, dict[int, Run]] = defaultdict(dict)
    for run in listing.runs():  # oldest first, so a trial's latest run remains
        if run.sweep:
            runs_by_sweep[run.sweep.id][run.sweep.number] = run
    for path in sorted(_get_manifest_directory().glob("*.json"), reverse=True):
        with suppress(OSError, ValueError, TypeError):  # it is damaged, or of a later version
            manifest = SweepManifest(**json.loads(path.read_text()))
            if name_or_id in (manifest.name, manifest.id):
                yield manifest, runs_by_sweep[manifest.id]


def _get_manifest_directory() -> Path:
    return store.get_runs_directory().with_name("sweeps")
