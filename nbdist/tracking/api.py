"""The public functions that start, resume and end runs."""

import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from typing import Any

from nbdist.collectives.group import create_subgroup
from nbdist.collectives.world import get_world
from nbdist.errors import NbdistError
from nbdist.system.partial_jobs import filter_job_ranks

from . import attempts, script, takeover
from .agreement import require_equal_arguments
from .cluster_runs import leave_open_run_to_job
from .context import context
from .lifecycle import (
    begin_run,
    ensure_current_run,
    finish_run,
    flush_runs,
    get_logging_rank,
    get_logging_world_size,
    record_active_logger_keys,
)
from .listing import runs
from .loggers import parse_logger_options
from .params import normalize_params, normalize_text
from .pending import flush_pending_points
from .redaction import redact_value
from .registry import registry
from .run import Run, Status, get_status_for_error
from .run_params import ParamEdits, RunParams
from .series import LOGGED_KINDS, SeriesId
from .store.claims import release_claim
from .trials import get_trial_run


def start_run(
    name: str | None = None,
    *,
    params: Mapping[str, Any] | None = None,
    resume: Run | str | None = None,
    **loggers: Any,
) -> Run:
    """Ends any open run and starts one that lasts across cells, until `end_run`.

    As a context manager, the run ends with the block, and an exception there decides its status.
    On the ranks it is a collective of those that run the cell. Each argument must equal the first
    rank's, or be omitted or None.
    In a trial it returns the trial's run, whose parameters take precedence over `params`.

    Args:
        name: Shown in plots and tables. By default, the time of day.
        params: The hyperparameters: a mapping, or an object such as a dataclass or a namespace.
        resume: A stored run or its id, to continue instead of starting a new one. Steps count on,
            and a repeated `step` replaces its point. `name` renames it, and `params` are added.
        **loggers: External loggers that also get the run, each with True or a dict of options.
            Their keys are in `run.logger_keys`. `help(nbdist.comet)` lists that logger's options.

    Returns:
        The new or resumed run.

    Raises:
        MismatchError: The ranks' arguments differ.
        NbdistError: The run to resume does not exist, or another process is writing it.
        ValueError: A parameter contains itself, or is nested more than 100 levels deep.

    Example:
        run = nbdist.start_run("baseline", params={"lr": 0.1}, comet={"project": "digits"})

        with nbdist.start_run(resume=nbdist.last_run()):
            nbdist.log(loss=0.4)
    """

    def create_run() -> tuple[Run, dict[str, Any]]:
        """Also returns the arguments that were given, normalized."""
        run = Run(spans_cells=True, logger_options=parse_logger_options(loggers))
        arguments: dict[str, Any] = {
            logger: normalize_params(
                loggers[logger] if isinstance(loggers[logger], Mapping) else {}
            )
            for logger in run.logger_options
        }
        if resume is not None:
            arguments["resume"] = takeover.parse_run_id(resume)
        if isinstance(name, Run):
            raise TypeError("name must be a str, got a Run. To continue it, pass it as resume=.")
        if name is not None and (text := normalize_text(name)):
            run.name = arguments["name"] = text
        if snapshot := redact_value(normalize_params(params)):
            run.param_state, arguments["params"] = RunParams(snapshot), snapshot
        run.include_ranks(get_logging_world_size())
        for logger, options in run.logger_options.items():
            if options.resumes and _is_first_rank():
                run.previous_steps |= _find_last_steps(logger, options.get_rank_key(0))
        return run, arguments

    calls = _gather_results(create_run)
    require_equal_arguments({rank: arguments for rank, (_, arguments) in calls.items()})
    new_run, arguments = calls[min(calls)]
    if run := get_trial_run():
        if arguments.get("resume", run.id) != run.id:
            raise NbdistError(
                f"a trial logs to its own run, so it cannot resume the run {arguments['resume']}. "
                "To start from that run's checkpoint, pass the run to load_checkpoint()."
            )
        arguments["params"] = arguments.get("params", {}) | run.param_state.read_snapshot()
        run.logger_options = run.logger_options or new_run.logger_options
        run.include_ranks(run.world_size)
    elif "resume" in arguments:
        run = resume_run(arguments["resume"] if resume is None else resume, loggers)
    else:
        return _replace_open_run(attempts.continue_started_run(new_run))
    assert run
    run.name = arguments.get("name", run.name)
    run.param_state.apply_edits(ParamEdits(arguments.get("params", {}), []))
    return run


def exit_run(run: Run, error: BaseException | None) -> None:
    """Ends `run` at the end of its `with` block, unless it has been ended within."""
    if run is not context.open_run or run is get_trial_run():
        return
    if error:  # without a script's collective, which the peers may never call
        record_active_logger_keys()
        finish_run(run, get_status_for_error(error))
    else:  # "interrupted" if a background job is still logging to it
        _end_open_run("interrupted" if run.final_status == "interrupted" else "finished")


def end_run() -> None:
    """Ends the run that `start_run` began, if one is open, and saves it.

    In a `finally` block, the exception in flight makes the status "failed" or "interrupted",
    unless it is a `SystemExit` with exit status 0. In a trial it does nothing.

    Example:
        nbdist.start_run("baseline")
        nbdist.log(loss=0.5)
        nbdist.end_run()
    """
    if not get_trial_run():
        error = sys.exception()
        _end_open_run(get_status_for_error(error) if error else None)


def register_logger_key(logger: str, key: object) -> None:
    """Records in `run.logger_keys` the key under which another logger knows this rank's run.

    Args:
        logger: The logger's name.
        key: Its id for the run, which is converted to text.

    Example:
        nbdist.register_logger_key("wandb", wandb.run.id)
    """
    run = ensure_current_run()
    run.add_logger_key(get_logging_rank(), normalize_text(logger), normalize_text(key))


def _gather_results[T](function: Callable[[], T]) -> dict[int, T]:
    """By rank. Under torchrun, rank 0's result stands for those of the ranks before this one."""
    if isinstance(relay := script.get_relay(), script.TorchrunRelay):
        result = function()
        first_result = relay.broadcast_value(result, "start_run()")
        return dict.fromkeys(range(relay.rank), first_result) | {relay.rank: result}
    if len(ranks := _list_job_ranks()) == 1:
        return {ranks[0]: function()}
    world = get_world()
    group = world if ranks == world.ranks else create_subgroup(world.host, ranks)
    results = group.exchange_objects(group.validate_arguments(function), "start_run()")
    return dict(zip(ranks, results, strict=True))


def _list_job_ranks() -> tuple[int, ...]:
    return filter_job_ranks(range(get_logging_world_size()))


def _is_first_rank() -> bool:
    return get_logging_rank() == _list_job_ranks()[0]


def _replace_open_run(run: Run) -> Run:
    _release_open_run()
    begin_run(run)
    return run


def _release_open_run() -> None:
    for mirrors in list(registry.mirrors):
        mirrors.leave_open_run_to_job()
    leave_open_run_to_job()
    _end_open_run()


def resume_run(
    resumed: Run | str, loggers: Mapping[str, Any], is_implicit: bool = False
) -> Run | None:
    """With `is_implicit`, the user has not asked for it.

    Then a repeated step replaces no point, and the result is None if the run cannot be resumed.
    """
    path, rank = takeover.find_run_path(resumed), get_logging_rank()
    if (run := context.open_run) and run.id == path.stem:  # as when a cell is run again
        for name in parse_logger_options(loggers).keys() - run.logger_options.keys():
            raise NbdistError(f"an open run cannot get the logger {name}. Call end_run() first.")
        attempts.mark_steps_replaceable(run, None if takeover.is_own_writer() else rank)
        return run
    if run := attempts.continue_resumed_run(path.stem):
        return _replace_open_run(run)
    own_claim = None

    def claim_run() -> Run | None:
        nonlocal own_claim
        with suppress(NbdistError) if is_implicit else nullcontext():
            own_claim = takeover.claim_continuation(path, loggers) if _is_first_rank() else None
        return own_claim

    try:
        if not (continuation := _gather_results(claim_run)[_list_job_ranks()[0]]):
            return None
        _release_open_run()
        begin_run(
            run := takeover.adopt_continuation(continuation, resumed, path, rank, not is_implicit)
        )
    except BaseException:
        if own_claim:
            release_claim(path, own_claim.resume_time)
        raise
    flush_runs()  # so that readers see it as running
    return run


def _end_open_run(status: Status | None = None) -> None:
    flush_pending_points(wait=True)
    if run := context.open_run:
        record_active_logger_keys()
        if relay := script.get_relay():
            relay.end_run(run, status or run.final_status)
    finish_run(run, status)


def _find_last_steps(logger: str, key: str) -> dict[SeriesId, float]:
    """So that automatic steps continue where the external experiment `key` stopped."""
    last_steps: dict[SeriesId, float] = {}
    for run in runs():
        if run.logger_keys.get(0, {}).get(logger) == key:
            last_steps |= run.get_last_steps(LOGGED_KINDS)
    return last_steps
