"""Resumes or deletes a stored run, once no other process writes it."""

import re
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbdist.errors import NbdistError

from . import attempts, script, store
from .cluster_runs import release_from_clusters
from .context import is_cluster_rank
from .lifecycle import flush_runs, get_logging_world_size
from .locations import locate_store
from .loggers import loggers
from .registry import registry
from .reopening import reopen_run, replace_content
from .run import Run
from .series import LOGGED_KINDS, SERIES_KINDS
from .store import claims
from .store.database import get_journal_path

_SAVE_TIMEOUT_SECONDS = 5
_SAVE_POLL_SECONDS = 0.05


def parse_run_id(run: object) -> str:
    if not isinstance(run, Run | str):
        raise TypeError(f"resume must be a Run or its id, got {type(run).__name__}")
    run_id = run.id if isinstance(run, Run) else run.strip().removesuffix(".sqlite")
    if not re.fullmatch(r"\w[\w .()-]*", run_id):
        raise ValueError(f"resume must be a Run or its id, as in nbdist.runs(), got {run!r}")
    return run_id


def is_own_writer() -> bool:
    """Whether this process saves what it logs, unlike a rank."""
    return not (is_cluster_rank() or script.get_relay())


def find_run_path(run: Run | str) -> Path:
    """A writer can follow a `Run` to another store than the current one."""
    if isinstance(run, Run) and run.files.directory and is_own_writer():
        return Path(f"{run.files.directory}.sqlite")
    run_id = parse_run_id(run)
    return store.get_run_path(run_id, Path(locate_store(run_id).directory))


def claim_continuation(path: Path, logger_values: Mapping[str, Any]) -> Run:
    """Returns a copy without points. The claim lasts until the writer has saved it as running."""
    if not (claim := _claim_ended_run(path)):
        raise NbdistError(
            f"there is no run with the id {path.stem!r} in {path.parent}. Pass a Run or its id, "
            "as in resume=nbdist.runs(name=...)[-1]. On a host that does not share that "
            "directory, call start_run(resume=...) in the kernel."
        )
    claim_time, stored_run = claim
    try:
        run = stored_run.create_continuation(stored_run.param_state.read_snapshot())
        run.previous_steps = stored_run.get_last_steps(SERIES_KINDS)  # which verifies every point
        run.status, run.spans_cells, run.resume_time = "running", True, claim_time
        run.logger_options = {
            name: options
            for name, logger in loggers.items()
            if (
                options := logger.parse_resume_options(
                    logger_values.get(name), _select_keys(stored_run, name, logger_values.get(name))
                )
            )
        }
        run.include_ranks(get_logging_world_size())
    except BaseException:
        claims.release_claim(path, claim_time)
        raise
    return run


def _select_keys(run: Run, logger: str, value: object) -> dict[int, str]:
    """By rank. An experiment that the user has started is continued only if `value` asks."""
    if logger in run.upload_keys or value is None:
        return dict(enumerate(run.upload_keys.get(logger, ())))
    return {rank: keys[logger] for rank, keys in run.logger_keys.items() if logger in keys}


def adopt_continuation(
    continuation: Run, resumed: Run | str, path: Path, rank: int, replaces_steps: bool
) -> Run:
    """Returns the run that this process logs to, given the result of `claim_continuation`."""
    if not is_own_writer():
        if own_copy := registry.runs.get(continuation.id):  # whose last points may be unsaved
            continuation.previous_steps |= {
                series_id: max(step, continuation.previous_steps.get(series_id, step))
                for series_id, step in own_copy.get_last_steps(LOGGED_KINDS).items()
            }
        if replaces_steps:
            continuation.unsent_restart_ranks.append(rank)
        return continuation
    stored_run = store.load_run(path)
    run = registry.runs.get(stored_run.id) or (resumed if isinstance(resumed, Run) else stored_run)
    _forget_run(run.id)
    release_from_clusters(run)
    replace_content(run, stored_run)
    run.previous_steps = run.get_last_steps(LOGGED_KINDS)
    if replaces_steps:
        run.mark_steps_replaceable(None)
    reopen_run(run, continuation.copy_header(), path)
    return run


def delete_run(run: Run) -> None:
    path = find_run_path(run)
    if (own_copy := registry.runs.get(run.id)) and own_copy.status == "running":
        raise NbdistError(
            f"the run {run.name!r} is still open, so it cannot be deleted. Call nbdist.end_run() "
            "first, or let its cell end."
        )
    claim = _claim_ended_run(path)
    try:
        _forget_run(run.id)
        for file in path, get_journal_path(path):  # first, so that what is left is garbage
            file.unlink(missing_ok=True)
    except BaseException:
        if claim:
            claims.release_claim(path, claim[0])
        raise
    claims.remove_claims(path)
    shutil.rmtree(directory := path.with_suffix(""), ignore_errors=True)  # a peer may also do it
    with suppress(FileNotFoundError):
        shutil.rmtree(directory)


def _forget_run(run_id: str) -> None:
    for mirrors in list(registry.mirrors):
        mirrors.forget_run(run_id)
    registry.forget_run(run_id)


def _claim_ended_run(path: Path) -> tuple[float, Run] | None:
    """Returns the claim's time and the stored run, or None if there is no file.

    It retries while a peer holds the claim, or this process's writer may have yet to save the end.
    """
    if is_cluster_rank():
        attempts.save_report(_SAVE_TIMEOUT_SECONDS)
    flush_runs()
    relay, is_mirrored = script.get_relay(), registry.mirrors and path.stem in registry.runs
    is_end_pending = path.stem in relay.run_ids if relay else is_mirrored
    # Under MPI, `end_run` has waited for the first save.
    is_file_pending = is_end_pending and not isinstance(relay, script.MpiRelay)
    deadline = time.monotonic() + _SAVE_TIMEOUT_SECONDS
    while True:
        is_last_attempt = time.monotonic() >= deadline
        try:
            if path.exists():
                return _claim_file(path)
            if is_last_attempt or not is_file_pending:
                return None
        except claims.RunBusyError:
            if is_last_attempt or is_own_writer():
                raise
        except claims.RunOpenError:
            if is_last_attempt or not is_end_pending:
                raise
        time.sleep(_SAVE_POLL_SECONDS)


def _claim_file(path: Path) -> tuple[float, Run] | None:
    claim_time = claims.acquire_claim(path)
    try:
        stored_run = store.load_run(path)
        claims.require_no_writer(stored_run, path)
    except BaseException:
        claims.release_claim(path, claim_time)
        if path.exists():
            raise
        return None  # the previous holder of the claim has deleted it
    return claim_time, stored_run
