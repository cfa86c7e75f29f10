"""The names of detached clusters, for the magics' messages and Tab completion."""

from contextlib import suppress

from nbdist.errors import ClusterError
lazy from nbdist.daemon.lifecycle import list_clusters


def format_attach_hint() -> str:
    """Returns sentences to append for a kernel that has no cluster, or ""."""
    if not (names := list_cluster_names()):
        return ""
    name = names[0] if len(names) == 1 else "NAME"
    return (
        f" Detached: {', '.join(names)}. Use `%distributed attach {name}`, or end it with "
        f"`nbdist stop {name}`."
    )


def list_cluster_names() -> list[str]:
    with suppress(ClusterError):  # an unusable directory matters only to those who detach
        return [entry.name for entry in list_clusters()]
    return []
