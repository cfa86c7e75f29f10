"""Implements `%%distributed` and the subcommands of `%distributed`, as calls to `Cluster`."""

import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, line_cell_magic, magics_class
from IPython.display import display

from nbdist.cli.start_options import DETACHMENT_OPTIONS
from nbdist.cluster import Cluster
from nbdist.cluster.current import (
    apply_start_overrides,
    attach_current_cluster,
    current_cluster,
    describe_detachment,
    get_connected_cluster,
    has_running_job,
    start_current_cluster,
)
from nbdist.cluster.sweep import get_last_sweep
from nbdist.compat.ipython import get_running_cell_number, record_latest_error
from nbdist.display import dashboard
from nbdist.display.charts.rank_tables import format_activity_text, format_status_table
from nbdist.engine.tasks import get_variables
from nbdist.errors import CellError
from nbdist.supervisor.launchers.settings import Settings
from nbdist.supervisor.stacks import format_stacks
from nbdist.system.interrupts import hide_interrupt_traceback
from nbdist.system.rank_format import format_rank_count, parse_ranks
from nbdist.tracking.lifecycle import get_open_run
lazy from nbdist.sweeps.api import Cell, run_sweep

from .cell_options import CELL_PARSER
from .detached import format_attach_hint
from .hints import add_push_hints, print_pull_hint
from .line_options import LINE_PARSER, format_line_help
from .parser import MagicArgumentParser, parse_pull_source, split_variable_names
from .routing import CellRouter, preserve_line_numbers
from .sweep_options import parse_sweep_arguments

type NamesByRank = dict[int | None, list[str]]
"""The variables to pull from each rank. The key None stands for all ranks."""

_HELP_INTRODUCTION = """\
Run cells on every rank of an MPI cluster, which the first such cell starts.

    %%distributed --push lr --pull total@0
    total = nbdist.allreduce(lr * nbdist.rank())

The ranks keep their variables between cells, apart from the kernel's. `push` and `pull` copy them.
"""


@magics_class
class DistributedMagics(Magics):
    """The cell magic `%%distributed`, and a `_handle_x` method for each `%distributed x`."""

    shell: InteractiveShell

    def __init__(self, shell: InteractiveShell, router: CellRouter) -> None:
        super().__init__(shell)
        self._router = router
        shell.events.register("post_run_cell", print_pull_hint)

    @line_cell_magic
    def distributed(self, line: str, cell: str | None = None) -> None:
        options = (LINE_PARSER if cell is None else CELL_PARSER).parse_line(line)
        with hide_interrupt_traceback():
            if options and cell is not None:
                self._run_cell(options, cell)
            elif options:
                arguments = vars(options)
                getattr(self, f"_handle_{arguments.pop('command')}")(**arguments)

    distributed.__doc__ = f"{_HELP_INTRODUCTION}\n{CELL_PARSER.format_help()}\n{format_line_help()}"

    def _run_cell(self, options: Namespace, cell: str) -> None:
        sweep_arguments = parse_sweep_arguments(options, self.shell.user_ns)
        pushed_variables = self._get_kernel_variables(options.push)
        cluster = current_cluster() or _start_cluster()
        with _convert_to_usage_error(CELL_PARSER):
            cluster = cluster.options(
                ranks=_parse_ranks_option(options.ranks, cluster),
                timeout=options.timeout,
                name=options.name,
                plot=not options.no_plot,
                max_restarts=options.max_restarts,
                profile=options.profile,
            )
        pulled_names = _group_names_by_rank(options.pull, None, cluster)
        starts_run = options.name and not sweep_arguments
        if starts_run and (open_run := get_open_run()) and not has_running_job(cluster):
            raise UsageError(
                f"--name cannot start a run while the run {open_run.name!r} is open; "
                "first call nbdist.end_run()"
            )
        if pushed_variables:
            cluster.push(**pushed_variables)
        code = cell if options.implied else preserve_line_numbers(cell, "%%distributed")
        cell_number = get_running_cell_number(self.shell)

        def finish_cell(error: CellError | None) -> None:
            if error:
                add_push_hints(error, self.shell.user_ns)
                record_latest_error(error)  # IPython does not see that of a background cell
            else:
                self._pull_variables(cluster, pulled_names)

        if options.background and not sweep_arguments:
            cluster.execute_in_background(code, cell_number=cell_number, then=finish_cell)
            return
        try:
            if sweep_arguments:
                with _convert_to_usage_error():
                    run_sweep(
                        Cell(code, cell_number, finish_cell), cluster=cluster, **sweep_arguments
                    )
            else:
                cluster.execute(code, cell_number=cell_number)
        except CellError as error:
            finish_cell(error)
            raise
        finish_cell(None)

    def _handle_start(self, **options: Any) -> None:
        options = {name: value for name, value in options.items() if value is not None}
        if options.keys() & DETACHMENT_OPTIONS:
            _require_no_owned_cluster()
            with _convert_to_usage_error():
                start_current_cluster(**options)  # which says whether it started or attached
            return
        if not (cluster := get_connected_cluster()):
            _start_cluster(**options)
            return
        options = apply_start_overrides(options)
        with _convert_to_usage_error():
            has_other_settings = (
                options
                and Settings.from_options(**{"n": cluster.size, **options}) != cluster.settings
            )
        if has_other_settings:
            raise UsageError(
                f"a cluster of {format_rank_count(cluster.size)} is running with other options. "
                "Use `%distributed restart`, or discard its variables with `%distributed stop`."
            )
        print(f"Already running {format_rank_count(cluster.size)}.")

    def _handle_attach(self, name: str | None) -> None:
        _require_no_owned_cluster()
        with _convert_to_usage_error():
            attach_current_cluster(name)

    def _handle_stop(self) -> None:
        if not (cluster := current_cluster()):
            print(_describe_missing_cluster())
            return
        cluster.stop()
        print(f"Stopped {format_rank_count(cluster.size)}.")

    def _handle_restart(
        self, n: int | None, keep: list[str], keep_all: bool, hosts: str | None
    ) -> None:
        if not (keep or keep_all) and not current_cluster():
            _start_cluster(n=n, hosts=hosts)
            return
        cluster, names = _require_cluster(), split_variable_names(keep)
        with _convert_to_usage_error():
            cluster.restart(n, keep=names, keep_all=keep_all, hosts=hosts)
        kept = "" if keep_all else f" Kept: {', '.join(names) or 'nothing'}."
        print(f"Restarted with {format_rank_count(cluster.size)}.{kept}")

    def _handle_stacks(self) -> None:
        print(format_stacks(_require_cluster().stacks()) or "No rank is busy.")

    def _handle_interrupt(self, ranks: list[str] | None) -> None:
        _select_ranks(_require_cluster(), ranks).interrupt()

    def _handle_wait(self, ranks: list[str] | None) -> None:
        _select_ranks(_require_cluster(), ranks).wait()

    def _handle_auto(self, state: str) -> None:
        self._router.is_auto_enabled = state == "on"
        if self._router.is_auto_enabled:
            print("Cells now run on the ranks, unless they begin with %%local.")
        else:
            print("Cells now run in the kernel.")

    def _handle_debug(self, rank: int | None) -> None:
        with _convert_to_usage_error():
            _require_cluster().debug(rank)

    def _handle_status(self) -> None:
        if not (cluster := current_cluster()):
            print(_describe_missing_cluster())
            return
        statuses = cluster.status()
        print(format_status_table(statuses))
        print(f"\nMPI: {statuses[0].mpi}, launched by {cluster.settings.mpiexec}")
        print(f"Transport: {statuses[0].transport}")
        if detachment := describe_detachment(cluster):
            print(detachment)
        if (sweep := get_last_sweep()) and sweep.is_running:
            print(f"Running: {sweep!r}")
        if activity := cluster.activity():
            print(f"\nIn the latest cell:\n{format_activity_text(activity)}")

    def _handle_dashboard(self) -> None:
        display(dashboard())

    def _handle_trace(self, file: str) -> None:
        try:
            path = _require_cluster().export_trace(file)
        except OSError as error:
            raise UsageError(str(error)) from None
        print(f"Wrote {path}. Open it in Perfetto.")

    def _handle_push(self, names: list[str], ranks: list[str] | None) -> None:
        variables = self._get_kernel_variables(names)
        _select_ranks(current_cluster() or _start_cluster(), ranks).push(**variables)

    def _handle_pull(self, names: list[str], rank: int | None, ranks: list[str] | None) -> None:
        cluster = _select_ranks(_require_cluster(), ranks)
        self._pull_variables(cluster, _group_names_by_rank(names, rank, cluster))

    def _handle_scatter(self, names: list[str], ranks: list[str] | None) -> None:
        variables = self._get_kernel_variables(names)
        _select_ranks(current_cluster() or _start_cluster(), ranks).scatter(**variables)

    def _handle_gather(self, names: list[str], ranks: list[str] | None) -> None:
        cluster = _select_ranks(_require_cluster(), ranks)
        self.shell.push({name: cluster.gather(name) for name in split_variable_names(names)})

    def _get_kernel_variables(self, tokens: list[str]) -> dict[str, Any]:
        try:
            return get_variables(split_variable_names(tokens), self.shell.user_ns)
        except NameError as error:
            raise UsageError(f"{error} in the kernel") from None

    def _pull_variables(self, cluster: Cluster, names_by_rank: NamesByRank) -> None:
        variables: dict[str, Any] = {}
        for rank, names in names_by_rank.items():
            variables |= cluster.pull_many(names, rank=rank)
        self.shell.push(variables)  # only now, so that a failed pull assigns nothing


def _start_cluster(**options: Any) -> Cluster:
    start_time = time.monotonic()
    with _convert_to_usage_error():
        cluster = start_current_cluster(**options)
    print(f"Started {format_rank_count(cluster.size)} in {time.monotonic() - start_time:.1f} s.")
    return cluster


def _require_cluster() -> Cluster:
    if cluster := current_cluster():
        return cluster
    if hint := format_attach_hint():
        raise UsageError(f"this kernel has no cluster.{hint}")
    raise UsageError("no cluster is running; start one with `%distributed start`")


def _parse_ranks_option(tokens: list[str] | None, cluster: Cluster) -> list[int] | None:
    return parse_ranks(" ".join(tokens), cluster.size) if tokens else None


def _select_ranks(cluster: Cluster, tokens: list[str] | None) -> Cluster:
    with _convert_to_usage_error():
        return cluster.options(ranks=_parse_ranks_option(tokens, cluster))


def _describe_missing_cluster() -> str:
    hint = format_attach_hint()
    return f"This kernel has no cluster.{hint}" if hint else "No cluster is running."


def _require_no_owned_cluster() -> None:
    if (cluster := current_cluster()) and not cluster.name:
        raise UsageError(
            f"this kernel is running {format_rank_count(cluster.size)} that cannot be detached. "
            "Pull the variables that you need, and then run `%distributed stop`."
        )


def _group_names_by_rank(
    tokens: list[str], default_rank: int | None, cluster: Cluster
) -> NamesByRank:
    """Parses and validates the arguments of `pull`, such as `x, model@0`."""
    names_by_rank: NamesByRank = {}
    for token in split_variable_names(tokens):
        name, rank = parse_pull_source(token, default_rank)
        if rank is not None and rank not in range(cluster.size):
            raise UsageError(f"there is no rank {rank}; ranks go from 0 to {cluster.size - 1}")
        if any(name in names for other_rank, names in names_by_rank.items() if other_rank != rank):
            raise UsageError(
                f"{name!r} is pulled twice, from different ranks. "
                "Pull it once without @RANK to get a list of its values by rank."
            )
        names_by_rank.setdefault(rank, []).append(name)
    return names_by_rank


@contextmanager
def _convert_to_usage_error(parser: MagicArgumentParser | None = None) -> Iterator[None]:
    """Reports a ValueError without a traceback, followed by the usage of `parser` if given."""
    try:
        yield
    except ValueError as error:
        if parser:
            parser.error(str(error))
        raise UsageError(str(error)) from None
