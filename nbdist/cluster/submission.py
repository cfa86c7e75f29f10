"""Submits jobs to a service, with the options of a view of the cluster."""

import inspect
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nbdist.engine import tasks
from nbdist.protocol.service import JobSpec
from nbdist.serialization import SerializedPayload
from nbdist.service.interface import ClusterService
from nbdist.supervisor import observer as observers
from nbdist.supervisor.job import JobContext
from nbdist.system.interrupts import InterruptGuard
from nbdist.tracking.lifecycle import get_running_source

type SourceGetter = Callable[[], str]
"""Returns the user's code that a job runs."""


@dataclass(frozen=True)
class JobOptions:
    """The arguments of `Cluster.options`."""

    ranks: Sequence[int] | None = None
    timeout: float | None = None
    name: str | None = None
    plot: bool = True
    max_restarts: int = 0
    profile: bool = False

    def select_ranks(self, size: int) -> list[int]:
        """Validates `ranks` again, since a restart may have reduced `size`."""
        return normalize_ranks(self.ranks or range(size), size)

    def create_spec(
        self,
        size: int,
        task: Callable[..., Any],
        *arguments: Any,
        get_source: SourceGetter | None = None,
    ) -> JobSpec:
        """Returns the job that calls `task` with these options, in a cluster of `size` ranks."""
        ranks = self.select_ranks(size)
        spec = JobSpec(task, arguments, ranks, self.name, self.timeout, self.plot, get_source)
        if task in (tasks.execute_cell, tasks.call_function):
            return replace(spec, max_restarts=self.max_restarts, profile=self.profile)
        return spec


def normalize_ranks(ranks: Iterable[int], size: int) -> list[int]:
    """Returns `ranks` sorted and without duplicates, or raises if any is outside the world."""
    ranks = sorted(set(map(operator.index, ranks)))
    if not ranks or ranks[0] < 0 or ranks[-1] >= size:
        raise ValueError(f"ranks must be one or more integers from 0 to {size - 1}, got {ranks}")
    return ranks


def run_task(
    service: ClusterService,
    options: JobOptions,
    task: Callable[..., Any],
    *arguments: Any,
    get_source: SourceGetter | None = None,
) -> list[SerializedPayload]:
    """Runs a function of `engine.tasks`. Its payloads can be deserialized until the next job."""
    spec = options.create_spec(service.settings.size, task, *arguments, get_source=get_source)
    context = create_foreground_context(spec.plot, spec.ranks)
    with context.interrupts:
        return service.submit_job(spec, context)()


def create_foreground_context(plot: bool, ranks: Sequence[int]) -> JobContext:
    return JobContext(observers.create_observer(plot, ranks), InterruptGuard(redeliver=False))


def fetch_task_results(
    service: ClusterService,
    options: JobOptions,
    task: Callable[..., Any],
    *arguments: Any,
    get_source: SourceGetter | None = None,
) -> list[tasks.Objects]:
    """Like `run_task`, but deserializes the payloads and releases them on the ranks."""
    needs_release = True  # a job that fails on one rank may have left payloads on the others
    try:
        payloads = run_task(service, options, task, *arguments, get_source=get_source)
        needs_release = any(payload.address for payload in payloads)
        return [payload.deserialize_objects() for payload in payloads]
    finally:
        if needs_release:
            service.release_payloads(options.ranks or range(service.settings.size))


def get_function_source(function: Callable[..., Any]) -> str:
    """For a function that nbdist runs on the user's behalf, returns the calling cell or script."""
    if str(getattr(function, "__module__", "")).startswith("nbdist."):
        return get_running_source()
    try:
        return inspect.getsource(function)
    except OSError, TypeError:
        return getattr(function, "__qualname__", "")
