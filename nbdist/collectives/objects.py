"""The collectives on arbitrary picklable objects."""

from typing import Any

from nbdist.serialization import pickling

from .byte_transfers import allgather_bytes, broadcast_bytes
from .group import Group, unpickle_on_rank
from .world import get_world


def broadcast_object(obj: Any, root: int = 0, *, group: Group | None = None) -> Any:
    """Copies the root's `obj` to every rank.

    Args:
        obj: Any picklable object. It is ignored on the other ranks.
        root: The world rank whose `obj` is sent.
        group: The ranks that take part. The default is the world.

    Returns:
        `obj` itself on the root, and a copy of it on the other ranks.

    Example:
        config = nbdist.broadcast_object(load_config() if nbdist.rank() == 0 else None)
    """
    group = group or get_world()
    source = group.validate_arguments(lambda: group.validate_rank(root))
    is_root = group.host.rank == source
    data = group.validate_arguments(lambda: pickling.dumps(obj) if is_root else b"")
    label = f"broadcast_object(root={source})"
    received = group.run_collective(
        lambda transport: broadcast_bytes(transport, data, source, label), lambda: label
    )
    return obj if is_root else unpickle_on_rank(received)


def allgather_object(obj: Any, *, group: Group | None = None) -> list[Any]:
    """Copies every rank's `obj` to every rank.

    Args:
        obj: Any picklable object.
        group: The ranks that take part. The default is the world.

    Returns:
        A list with a copy of each rank's `obj`, in rank order.

    Example:
        hostnames = nbdist.allgather_object(socket.gethostname())
    """
    group, label = group or get_world(), "allgather_object"
    data = group.validate_arguments(lambda: pickling.dumps(obj))
    parts = group.run_collective(
        lambda transport: allgather_bytes(transport, data, label), lambda: label
    )
    return list(map(unpickle_on_rank, parts))
