"""`Cluster`, the public interface to a set of ranks."""

import copy
import operator
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from nbdist.engine import tasks
from nbdist.errors import CellError, ClusterError
from nbdist.serialization import serialize_objects
from nbdist.service.direct import DirectService
from nbdist.supervisor.launchers.hostfile import Hosts
from nbdist.supervisor.launchers.settings import Settings
from nbdist.supervisor.status import RankStatus
from nbdist.system.rank_format import format_rank_count
from nbdist.tracking.activity import Activity
from nbdist.tracking.trace import write_trace

from . import submission
from .rank_pool import RankPool
from .reservations import Holder, format_code_label
from .transfers import VariableTransfers
lazy from .detached import start_detached_pool
lazy from .mapping import run_map


class Cluster(VariableTransfers):
    """Starts `n` ranks in one MPI world. They keep their variables until `stop`.

    Args:
        n: The number of ranks. Defaults to the GPU count, or else the usable CPUs, from 2 to 8.
        threads: The thread count of each rank. Defaults to its share of the CPUs.
        mpiexec: The path of the MPI launcher.
        mpi_args: Further arguments for `mpiexec`.
        hosts: A list such as "a:4,b:4", or the path of a hostfile. Defaults to this host.
        launcher: "mpi", or "slurm" to run in a Slurm allocation.
        partition, nodes, time, slurm_args: Passed to salloc, with `launcher="slurm"`.
        name: The name of a detached cluster. If that is running, this attaches to it.
        detached: Whether the ranks outlive this process, and a `with` block.
        idle_timeout: The hours with no job and no client after which they end. Defaults to 24.

    Example:
        >>> with nbdist.Cluster(n=2) as cluster:
        ...     cluster.run(nbdist.rank)
        [0, 1]
    """

    def __init__(
        self,
        n: int | None = None,
        *,
        threads: int | None = None,
        mpiexec: str | os.PathLike[str] | None = None,
        mpi_args: str | Sequence[str] = (),
        hosts: str | os.PathLike[str] | Hosts | None = None,
        launcher: str = "mpi",
        partition: str | None = None,
        nodes: int | None = None,
        time: str | int | None = None,
        slurm_args: str | Sequence[str] = (),
        name: str | None = None,
        detached: bool = False,
        idle_timeout: float | None = None,
    ) -> None:
        slurm = {"partition": partition, "nodes": nodes, "time": time, "slurm_args": slurm_args}
        settings = Settings.from_options(n, threads, mpiexec, mpi_args, hosts, launcher, **slurm)
        if detached or name is not None or idle_timeout is not None:
            self._ranks = start_detached_pool(settings, n, name, detached, idle_timeout)
        else:
            self._ranks = RankPool(DirectService(settings))

    def __repr__(self) -> str:
        state = "" if self.running else ", stopped"
        name = f" {self.name!r}" if self.name else ""
        return f"<nbdist.Cluster{name} of {format_rank_count(self.size)}{state}>"

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *_: object) -> None:
        if not self.name:
            self.stop()

    @property
    def name(self) -> str | None:
        """The name of a detached cluster, or else None."""
        return entry.name if (entry := self._ranks.service.entry) else None

    @property
    def settings(self) -> Settings:
        """How the ranks were launched, as in `cluster.settings.mpiexec`."""
        return self._ranks.service.settings

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self.settings.size

    @property
    def running(self) -> bool:
        """True until `stop` is called."""
        return self._ranks.service.is_running

    def options(
        self,
        *,
        ranks: Iterable[int] | None = None,
        timeout: float | None = None,
        name: str | None = None,
        plot: bool | None = None,
        max_restarts: int | None = None,
        profile: bool | None = None,
    ) -> Cluster:
        """Sets options of `%%distributed` for some calls. None keeps an option's current value.

        Args:
            ranks: The only ranks that the calls use.
            timeout: The number of seconds after which a call is interrupted.
            name: The name of the run that a call logs.
            plot: Whether logged metrics are plotted.
            max_restarts: How often a cell or function runs again, on new ranks, if a rank dies.
            profile: Whether a cell or function ends with a flame graph of each rank's wall time.

        Returns:
            A view of the same ranks, whose calls have these options.

        Example:
            >>> cluster.options(ranks=[1], timeout=60).execute("evaluate()")
        """
        if timeout is not None and not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, got {timeout}")
        if max_restarts is not None and operator.index(max_restarts) < 0:
            raise ValueError(f"max_restarts must be 0 or more, got {max_restarts}")
        if ranks is not None:
            ranks = submission.normalize_ranks(ranks, self.size)
        given: dict[str, Any] = {"ranks": ranks, "timeout": timeout, "name": name, "plot": plot}
        given |= {"max_restarts": max_restarts, "profile": profile}
        view = copy.copy(self)
        view._options = replace(self._options, **{k: v for k, v in given.items() if v is not None})
        return view

    def execute(self, code: str, *, cell_number: int | None = None) -> None:
        """Runs a cell on the ranks. Raises `CellError` if it fails on any.

        Args:
            code: The text of the cell, which may use IPython's syntax.
            cell_number: The number that tracebacks show, as in `Cell In[3]`.

        Example:
            >>> cluster.execute("x = nbdist.rank()")
        """
        self._fetch_results(
            tasks.execute_cell, code, cell_number, get_source=lambda: code, cell_number=cell_number
        )

    def execute_in_background(
        self,
        code: str,
        *,
        cell_number: int | None = None,
        then: Callable[[CellError | None], None] = lambda _: None,
    ) -> None:
        """Starts a cell on the ranks, and returns immediately. `wait` waits for it.

        Ranks that it does not use stay available, also for further background cells.

        Args:
            code, cell_number: As for `execute`.
            then: Called on another thread when the cell ends, with its `CellError` or None.

        Example:
            >>> cluster.execute_in_background("train()", then=print)
        """
        self._ranks.start_background_job(self._options, code, cell_number, then)

    def wait(self) -> None:
        """Waits for all background cells, or with `options(ranks=...)` for those on these ranks.

        It then raises their error. One `CellError` holds the failures of several cells.

        Example:
            >>> cluster.execute_in_background("train()")
            >>> cluster.wait()
        """
        self._ranks.wait_for_background_jobs(self._options.ranks)

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
        """Calls a function on the ranks. Raises `CellError` if it fails on any.

        Args:
            function: Any callable that cloudpickle can serialize. Its globals are copies of this
                process's variables. Names that this process lacks are looked up on the rank.
            *args: Its positional arguments, which are copied to each rank.
            **kwargs: Its keyword arguments, likewise.

        Returns:
            Its results, in rank order.

        Example:
            >>> cluster.run(lambda x: nbdist.allreduce(x), 21)
            [42, 42]
        """
        # The keys appear in the error if a value cannot be pickled.
        objects = {"the function": function, "an argument": args, "a keyword": kwargs}
        with serialize_objects(objects, self._service.endpoint) as payload:
            results = self._fetch_results(
                tasks.call_function,
                payload,
                self._options.ranks or range(self.size),
                get_source=lambda: submission.get_function_source(function),
            )
        return [result[tasks.RESULT_KEY] for result in results]

    def map(
        self, function: Callable[..., Any], /, *iterables: Iterable[Any], ranks_per_task: int = 1
    ) -> list[Any]:
        """Calls a function for each item, on whichever rank is free.

        If an item fails, the others still run, and a `MapError` then has their results.

        Args:
            function: As for `run`. What a call changes on its rank is undone afterwards.
            *iterables: One for each of its arguments. The shortest determines the item count.
            ranks_per_task: How many ranks make each call together. They are its world.

        Returns:
            The results in the order of the items, each from the call's rank 0.

        Example:
            >>> cluster.map(pow, [2, 3], [5, 2])
            [32, 9]
        """
        return run_map(self._ranks, self._options, function, iterables, ranks_per_task)

    def restart(
        self,
        n: int | None = None,
        *,
        keep: Sequence[str] = (),
        keep_all: bool = False,
        hosts: str | os.PathLike[str] | Hosts | None = None,
    ) -> None:
        """Replaces the ranks. On failure the old ones remain, unless Slurm needed their nodes.

        Args:
            n: The new number of ranks. Defaults to the current one, or to that of `hosts`.
            keep: The variables that each rank gets back. If `n` changes or a rank is dead or busy,
                they must be equal on all ranks, or name the one to copy from, as in "loss@0".
            keep_all: Whether each idle rank gets all its variables back. A new rank gets imports,
                functions, classes, replicated objects and `keep`. The rest is printed by name.
            hosts: As for `Cluster`. Defaults to the current hosts.

        Example:
            >>> cluster.restart(4, keep=["model", "optimizer"])
        """
        changes = (
            {"n": self.size if n is None else n} if hosts is None else {"n": n, "hosts": hosts}
        )
        settings = Settings.from_options(**self._service.settings.options | changes)
        self._ranks.restart(settings, [keep] if isinstance(keep, str) else list(keep), keep_all)

    def stop(self) -> None:
        """Stops the ranks, and ends any run that they left open.

        Example:
            >>> cluster.stop()
        """
        self._ranks.stop()

    def interrupt(self) -> None:
        """Interrupts all jobs, or with `options(ranks=...)` those on these ranks. It does not wait.

        Example:
            >>> threading.Timer(60, cluster.interrupt).start()
        """
        if self.running:
            self._ranks.interrupt(self._select_ranks())

    def status(self) -> list[RankStatus]:
        """Reads the status of the ranks, without waiting for busy ones.

        Returns:
            In rank order, records with fields such as `state`, `pid`, `host` and `memory`.

        Example:
            >>> [status.state for status in cluster.status()]
            ['idle', 'idle']
        """
        return self._service.get_rank_statuses()

    def activity(self) -> dict[int, Activity]:
        """Reports how the ranks spent the time of the latest job, and of those concurrent with it.

        Returns:
            By rank, records with fields such as `computing` and `waiting`, in seconds.

        Example:
            >>> cluster.activity()[0].waiting
        """
        return self._service.get_activity()

    def stacks(self) -> dict[int, str]:
        """Reads the Python stacks of the busy ranks. Any thread may call it during a cell.

        Returns:
            The formatted stacks, by rank.

        Example:
            >>> print(cluster.stacks()[0])
        """
        return self._service.fetch_busy_stacks()

    def export_trace(self, path: str | os.PathLike[str] = "trace.json") -> Path:
        """Writes the latest collectives of the idle ranks as a Chrome trace.

        Args:
            path: The file to write.

        Returns:
            The path of that file.

        Example:
            >>> cluster.export_trace("step.json")
        """
        reserved_ranks = self._ranks.reservations.get_owners()
        if not (ranks := [r for r in self._service.get_idle_ranks() if r not in reserved_ranks]):
            raise ClusterError("export_trace requires an idle rank, but all are busy or dead")
        results = self.options(ranks=ranks)._fetch_results(tasks.get_trace_spans)
        spans = (result[tasks.RESULT_KEY] for result in results)
        return write_trace(path, dict(zip(ranks, spans, strict=True)))

    def debug(self, rank: int | None = None) -> None:
        """Opens a post-mortem debugger on the latest failure.

        Args:
            rank: The rank to debug. Defaults to the lowest one that caused the failure.

        Example:
            >>> cluster.debug(rank=1)
        """
        if rank is None:
            if not (failed_ranks := self._service.get_failed_ranks()):
                raise ClusterError("the latest cell did not fail, so there is nothing to debug")
            rank = failed_ranks[0]
        with suppress(KeyboardInterrupt):  # which only closes the debugger
            [result] = self.options(ranks=[rank])._fetch_results(tasks.debug_failure)
            if not result[tasks.RESULT_KEY]:
                raise ClusterError(
                    f"the latest cell did not fail on rank {rank}, or left no frame. An earlier "
                    "failure is kept only while cells just inspect variables; run its cell again."
                )

    def query_idle_rank(self, query: Callable[..., Any], *arguments: Any) -> Any:
        """For the magics: calls one of `engine.queries` on the first idle rank, or returns None."""
        return self._service.query_idle_rank(query, *arguments)

    def _fetch_results(
        self,
        task: Callable[..., Any],
        *arguments: Any,
        get_source: submission.SourceGetter | None = None,
        cell_number: int | None = None,
    ) -> list[tasks.Objects]:
        pool, ranks = self._ranks, self._select_ranks()
        if get_source:
            holder = Holder(lambda: format_code_label(get_source(), cell_number))
            reservation = pool.reserve_for_job(ranks, holder, bool(self._options.max_restarts))
        else:
            reservation = pool.reservations.reserve_ranks(ranks, Holder(lambda: task.__name__))
        with reservation:
            return submission.fetch_task_results(
                self._service, self._options, task, *arguments, get_source=get_source
            )
