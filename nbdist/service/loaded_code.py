"""Frees the code that ranks have loaded for a sweep or `Cluster.map`."""

from collections.abc import Collection
from contextlib import suppress

from nbdist.engine.trials import unload_code
from nbdist.errors import NbdistError
from nbdist.protocol.service import JobSpec
from nbdist.supervisor.job import JobContext

from .interface import ClusterService


def release_loaded_code(
    service: ClusterService, ranks: Collection[int], context: JobContext
) -> None:
    """Skips stuck ranks, which free it when they next load code."""
    with suppress(NbdistError), context.interrupts:  # a rank or the connection is lost
        if idle_ranks := [rank for rank in service.get_idle_ranks() if rank in ranks]:
            service.submit_job(JobSpec(unload_code, (), idle_ranks), context)()
