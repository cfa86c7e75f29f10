"""The cluster that the magics use, and attaching to a detached one."""

from typing import Any

from .cluster import Cluster
lazy from .detached import attach_pool, describe_lifetime

_SLURM_OPTIONS = {"launcher", "partition", "nodes", "time", "slurm_args"}

_current_cluster: Cluster | None = None
start_overrides: dict[str, Any] = {}
"""The options of `nbdist run`, which take precedence over those of the notebook that it runs."""


def current_cluster() -> Cluster | None:
    """Gives access to the cluster that the magics use.

    Returns:
        That cluster, or None if it is not running.

    Example:
        >>> nbdist.current_cluster().pull("loss", rank=0)
    """
    return _current_cluster if _current_cluster and _current_cluster.running else None


def start_current_cluster(**options: Any) -> Cluster:
    """Starts `Cluster(**options)`, and makes it the one that the magics use."""
    global _current_cluster
    _current_cluster = Cluster(**apply_start_overrides(options))
    return _current_cluster


def attach_cluster(name: str | None = None) -> Cluster:
    """Attaches to a detached cluster, and takes it over from any other kernel or script.

    It shows what has ended since the last client left. Running cells become background cells.

    Args:
        name: The cluster's name. It is optional if only one is running.

    Returns:
        The cluster. It outlives this process, unless `stop` is called.

    Example:
        >>> cluster = nbdist.attach_cluster("train")
        >>> cluster.wait()
    """
    cluster = Cluster.__new__(Cluster)
    cluster._ranks = attach_pool(name)
    return cluster


def attach_current_cluster(name: str | None) -> None:
    """Makes `attach_cluster(name)` the one that the magics use."""
    global _current_cluster
    _current_cluster = attach_cluster(name)


def get_connected_cluster() -> Cluster | None:
    """As `current_cluster`, but None once a detached one has ended or has been taken over."""
    cluster = current_cluster()
    return cluster if cluster and not cluster._ranks.service.disconnect_reason else None


def has_running_job(cluster: Cluster) -> bool:
    """Whether a background cell or another thread is using some of its ranks."""
    return bool(cluster._ranks.reservations.get_owners())


def describe_detachment(cluster: Cluster) -> str:
    """Returns sentences on when a detached cluster ends, or "" for another."""
    return describe_lifetime(entry) if (entry := cluster._ranks.service.entry) else ""


def apply_start_overrides(options: dict[str, Any]) -> dict[str, Any]:
    """Adds `start_overrides` to `options`, and removes those that conflict with them."""
    conflicting_names = set()
    if start_overrides.get("launcher") == "slurm":
        conflicting_names = {"hosts"}
    elif start_overrides.keys() & {"hosts", "launcher"}:
        conflicting_names = _SLURM_OPTIONS
    return {name: options[name] for name in options.keys() - conflicting_names} | start_overrides
