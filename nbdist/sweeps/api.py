"""`run_sweep`: checks a sweep's arguments, and submits it to a cluster."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from nbdist.cluster import Cluster, current_cluster
from nbdist.cluster.background import FinishCallback
from nbdist.cluster.reservations import Holder
from nbdist.cluster.submission import create_foreground_context, get_function_source
from nbdist.cluster.sweep import Sweep
from nbdist.engine.trials import run_trial
from nbdist.errors import ClusterError
from nbdist.protocol.sweeps import SweepPlan, TrialRequest
from nbdist.system.arguments import parse_integer
from nbdist.system.rank_format import format_ranks
from nbdist.tracking.loggers import parse_logger_options
from nbdist.tracking.registry import registry

from .code import compute_code_digests, send_code
from .manifests import SweepManifest, resume_sweep
from .parameters import check_function_parameters
from .search import create_search


@dataclass(frozen=True)
class Cell:
    """The code of `%%distributed --sweep`, which `run_sweep` takes instead of a function."""

    text: str
    number: int | None
    on_finish: FinishCallback
    """Called when a background sweep ends."""


def run_sweep(
    function: Callable[..., Any] | Cell,
    space: Mapping[str, Any],
    *,
    ranks_per_trial: int = 1,
    trial_count: int | None = None,
    minimize: str | None = None,
    maximize: str | None = None,
    prune: bool = False,
    name: str | None = None,
    seed: int = 0,
    repeat_count: int = 1,
    study: Any = None,
    resume: bool = False,
    background: bool = False,
    cluster: Cluster | None = None,
    comet: bool | Mapping[str, Any] = False,
) -> Sweep:
    """Calls a function once for each setting of its parameters, on several ranks at once.

    Each call is a trial, with its own run and its own world of ranks. A trial that fails has its
    traceback in its run, and the sweep continues.

    Args:
        function: Takes the parameters as keywords. Its globals are as for `Cluster.run`.
        space: By parameter, a list of values or a `Uniform`. Lists alone make a grid.
        ranks_per_trial: The size of each trial's world.
        trial_count: The number of settings to try. Defaults to the whole grid, which is also
            the limit without `study`.
        minimize, maximize: The logged metric whose last value ranks the trials.
        prune: Whether trials that lag behind in that metric are stopped early.
        name: The start of the runs' names. Defaults to the function's name.
        seed: With a trial's number, determines its random numbers. It also seeds the search.
        repeat_count: The number of trials of each setting, which differ in their seeds.
        study: An Optuna study, whose sampler and pruner are used.
        resume: Whether to keep the completed trials of an earlier sweep with this name, code and
            options, and to run only the rest.
        background: Whether to return at once. `Sweep.wait` waits for the end.
        cluster: Defaults to that of the magics. Its `options` select ranks and a trial's timeout.
        comet: As for `start_run`. Each trial gets its own experiment.

    Returns:
        The sweep. After an error or an interrupt, `get_last_sweep` returns it.

    Raises:
        CellError: The first trials all failed alike.
        ClusterError: There is no cluster, its ranks are busy, or too few are alive.

    Example:
        >>> sweep = nbdist.run_sweep(train, {"lr": [0.1, 0.01]}, minimize="val_loss")
        >>> sweep.best_run.params
        {'lr': 0.1}
    """
    cell = function if isinstance(function, Cell) else None
    if not (cell or callable(function)):
        raise TypeError(f"function must be callable, got a {type(function).__name__}")
    ranks_per_trial = parse_integer("ranks_per_trial", ranks_per_trial, minimum=1)
    seed = parse_integer("seed", seed, minimum=0)
    cluster = _select_live_ranks(cluster or current_cluster(), ranks_per_trial)
    parse_logger_options(loggers := {"comet": comet} if comet else {})
    search = create_search(
        space,
        trial_count=trial_count,
        minimize=minimize,
        maximize=maximize,
        prune=prune,
        repeat_count=repeat_count,
        seed=seed,
        study=study,
        is_detached=bool(cluster.name),
    )
    if callable(function):
        check_function_parameters(function, search.parameter_names)
    name = str(name or cluster._options.name or _get_function_name(function))
    options = {
        "the kind of code": "cell" if cell else "function",
        "seed": seed,
        "ranks_per_trial": ranks_per_trial,
        "repeat_count": search.repeat_count,
        "the parameters' names": sorted(search.parameter_names),
        "pruning": search.is_pruning and repr(search.objective),
    }
    request = TrialRequest(cell.number if cell else None, {}, {}, seed)
    source = cell.text if cell else get_function_source(_unwrap_partial(function))
    spec = cluster._options.create_spec(cluster.size, run_trial, request, get_source=lambda: source)
    pool, holder = cluster._ranks, Holder(lambda: f"the sweep {name!r}", background)
    code = cell.text if cell else function
    with pool.reserve_for_job(spec.ranks, holder) as reservation:
        manifest = SweepManifest(name, options, compute_code_digests(cluster, code, search))
        kept_runs = resume_sweep(manifest, search) if resume else {}
        paths = {number: registry.saver.get_path(run) for number, run in kept_runs.items()}
        send_code(cluster, code, search)
        manifest.save_file()
        search.sweep_id = manifest.id
        plan = SweepPlan(manifest.id, name, search, ranks_per_trial, loggers, paths)
        spec, sweep = replace(spec, sweep=plan), Sweep(plan.create_progress())
        if background:
            on_finish = cell.on_finish if cell else lambda _: None
            pool.submit_in_background(spec, holder, on_finish, sweep)
        else:
            context = create_foreground_context(spec.plot, spec.ranks)
            reservation.interrupts = context.interrupts
            with context.interrupts:
                sweep._follow_job(partial(pool.service.submit_job, spec), context)()
    return sweep


def _select_live_ranks(cluster: Cluster | None, ranks_per_trial: int) -> Cluster:
    """Returns a view of `cluster` without its dead ranks, or raises if it cannot run a sweep."""
    if not cluster:
        raise ClusterError(
            "run_sweep needs a cluster, and this process has none. Call it in the kernel after "
            "`%distributed start`, or pass cluster=nbdist.Cluster(n) in a script run by `python`."
        )
    if len(ranks := cluster._select_ranks()) < ranks_per_trial:
        raise ClusterError(
            f"ranks_per_trial is {ranks_per_trial}, but the sweep has only {format_ranks(ranks)}. "
            "Lower it, or use more ranks."
        )
    if cluster._options.max_restarts or cluster._options.profile:
        raise ValueError(
            "a sweep supports neither max_restarts nor profile. It continues after a rank's "
            "death, and resume=True runs its failed trials again."
        )
    live_ranks = [
        s.rank for s in cluster.status() if s.state in ("idle", "busy") and s.rank in ranks
    ]
    if len(live_ranks) < ranks_per_trial:
        raise ClusterError(
            f"ranks_per_trial is {ranks_per_trial}, but too few ranks are alive; dead: "
            f"{format_ranks(set(ranks).difference(live_ranks))}. `%distributed restart --keep-all` "
            "continues on new ranks."
        )
    return cluster.options(ranks=live_ranks)


def _unwrap_partial(function: Any) -> Any:
    return function.func if isinstance(function, partial) else function


def _get_function_name(function: Any) -> str:
    name = getattr(_unwrap_partial(function), "__name__", "")
    return name if name.isidentifier() else "sweep"
