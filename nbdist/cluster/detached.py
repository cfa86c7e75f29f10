"""Starts or finds a detached cluster, and connects this process to it."""

import math
import shlex
import time
import weakref
from functools import partial

from nbdist.compat.ipython import record_latest_error
from nbdist.daemon.launch import start_daemon, wait_until_ready
from nbdist.daemon.lifecycle import find_entry
from nbdist.daemon.registry import ClusterEntry, format_idle_hours
from nbdist.errors import CellError, ClusterError
from nbdist.service.remote import RemoteService
from nbdist.service.server import ClusterServer
from nbdist.supervisor.kernel_state import startup_environment
from nbdist.supervisor.launchers.settings import Settings
from nbdist.system.rank_format import format_rank_count

from .rank_pool import RankPool

# By cluster id. A process is one client: its `Cluster` objects do not take over from each other.
_attached_pools: weakref.WeakValueDictionary[str, RankPool] = weakref.WeakValueDictionary()


def start_detached_pool(
    settings: Settings, n: int | None, name: str | None, detached: bool, idle_timeout: float | None
) -> RankPool:
    """Starts the cluster `name`, or attaches if it is running with the options that were given.

    The arguments other than `settings` are those of `Cluster`.
    """
    if name is None or not detached:
        raise ValueError(
            "a detached cluster needs a name, and only it has a name or an idle timeout: pass "
            '`--name NAME --detach`, or in Python `name="NAME", detached=True`'
        )
    start_time, options = time.monotonic(), _format_options(settings)
    create_server = partial(ClusterServer, settings, startup_environment)
    entry, is_new = start_daemon(name, create_server, idle_timeout, options)
    if is_new:
        pool = _attached_pools[entry.id] = RankPool(RemoteService(entry))
        seconds = time.monotonic() - start_time
        print(f"Started {format_rank_count(entry.size)} in {seconds:.1f} s.")
        print(describe_lifetime(entry))
        return pool
    actual = entry.options | {"idle_timeout": f"{entry.idle_timeout:g}"}
    options["idle_timeout"] = f"{idle_timeout or 0:g}"
    # A restart may have changed the size. The line that started the cluster still attaches.
    given = settings.options | {
        "n": n not in (None, entry.size),
        "launcher": settings.slurm,
        "idle_timeout": idle_timeout,
    }
    if differences := [
        f"{key}={actual.get(key) or None}, not {value}"
        for key, value in options.items()
        if given.get(key) and actual.get(key) != value
    ]:
        raise ClusterError(
            f"the cluster {entry.name!r} is running, and was started with "
            f"{'; '.join(differences)}. `%distributed attach {entry.name}` attaches to it as it "
            f"is. Else use another name, or discard its variables with `nbdist stop {entry.name}`."
        )
    return _attach_entry(entry)


def attach_pool(name: str | None) -> RankPool:
    """Attaches to the cluster `name`, or to the only one."""
    return _attach_entry(wait_until_ready(find_entry(name)))


def describe_lifetime(entry: ClusterEntry) -> str:
    timeout = ""
    if entry.idle_timeout < math.inf:
        timeout = f"after {format_idle_hours(entry.idle_timeout)} with no client, or "
    return (
        f"The cluster {entry.name!r} is detached. It ends {timeout}with `nbdist stop {entry.name}`."
    )


def _attach_entry(entry: ClusterEntry) -> RankPool:
    pool = _attached_pools.get(entry.id)
    if pool and not pool.service.disconnect_reason:
        print(f"Already attached to {_describe_cluster(entry)}.")
        return pool
    pool = _attached_pools[entry.id] = RankPool(RemoteService(entry))
    print(f"Attached to {_describe_cluster(entry)}.")
    pool.resume_jobs(_record_error)
    return pool


def _record_error(error: CellError | None) -> None:
    if error:
        record_latest_error(error)  # for %debug


def _describe_cluster(entry: ClusterEntry) -> str:
    return f"the cluster {entry.name!r} of {format_rank_count(entry.size)}"


def _format_options(settings: Settings) -> dict[str, str]:
    """Returns the arguments of `Cluster`, in a form that does not depend on their spelling."""
    options = settings.options | {
        "n": settings.size,
        "mpiexec": settings.mpiexec,
        "mpi_args": shlex.join(settings.mpi_args),
        "launcher": "slurm" if settings.slurm else "mpi",
        "slurm_args": settings.slurm and shlex.join(settings.slurm.arguments),
    }
    return {key: str(value or "") for key, value in options.items()}
