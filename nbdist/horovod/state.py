"""Horovod's initialization, rank queries and process sets."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from nbdist import collectives
from nbdist.collectives import new_group
from nbdist.collectives.group import Group
from nbdist.collectives.world import get_world
from nbdist.collectives.world_scopes import register_world_scope

from .matching import CallMatcher

__all__ = [
    *["init", "shutdown", "is_initialized"],
    *["rank", "size", "local_rank", "local_size", "cross_rank", "cross_size"],
    *["ProcessSet", "global_process_set", "add_process_set", "remove_process_set"],
]


class ProcessSet:
    """A subset of the ranks for collectives. Register it with `init` or `add_process_set`.

    Args:
        ranks: The members' world ranks, in any order.

    Example:
        >>> hvd.init(process_sets=[even_ranks := hvd.ProcessSet([0, 2])])
    """

    def __init__(self, ranks: Iterable[int]) -> None:
        self.ranks = sorted(ranks)
        self.process_set_id: int | None = None
        self._groups: tuple[Group, CallMatcher] | None = None
        """`group` and `matcher`, while the set is registered."""

    def __repr__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks})"

    def size(self) -> int | None:
        """Returns the number of members, or None if the set is not registered."""
        return len(self.ranks) if self._groups else None

    def rank(self) -> int | None:
        """Returns this rank's index in the set, -1 for a non-member, or None if not registered."""
        return self._groups[0].rank if self._groups else None

    def included(self) -> bool | None:
        """Returns whether this rank is a member, or None if the set is not registered."""
        return self._groups[0].rank >= 0 if self._groups else None

    @property
    def group(self) -> Group:
        """The group for calls that are matched in program order, such as an optimizer's."""
        return self._require_registered()[0]

    @property
    def matcher(self) -> CallMatcher:
        """The matcher for calls that are matched by kind and name."""
        group, matcher = self._require_registered()
        if group.rank < 0:
            raise ValueError(f"rank {group.host.rank} is not in {self}; check included() first")
        return matcher

    def _require_registered(self) -> tuple[Group, CallMatcher]:
        if not self._groups:
            _require_initialized()
            raise ValueError(f"{self} has not been added; call hvd.add_process_set")
        return self._groups


global_process_set = ProcessSet([])
"""All ranks, once `init` has been called."""
_registered_sets: list[ProcessSet] = []


def init(comm: Any = None, process_sets: Iterable[ProcessSet] | str | None = None) -> None:
    """Initializes Horovod's API. Call it on all ranks; it may be called again.

    Args:
        comm: An MPI communicator or a list of ranks. Unless empty, it must contain all ranks.
        process_sets: Process sets to register. "dynamic" has no effect, because sets can always
            be added later.

    Example:
        >>> hvd.init()
    """
    world = get_world()
    if comm is not None:
        comm_size = comm.Get_size() if hasattr(comm, "Get_size") else len(comm)
        if comm_size not in (0, world.size):
            raise ValueError(
                f"comm must contain all {world.size} ranks, got {comm_size}; "
                "use a ProcessSet for a subset"
            )
    if not is_initialized():
        global_process_set.ranks = list(world.ranks)
        _register_set(global_process_set, world)
    for process_set in () if isinstance(process_sets, str) else process_sets or ():
        if registered := _find_registered_set(process_set.ranks):  # a cell was run again
            vars(process_set).update(vars(registered))
        else:
            add_process_set(process_set)


def shutdown() -> None:
    """Reverses `init`, and removes all process sets."""
    while _registered_sets:
        _unregister_set(_registered_sets[-1])


def is_initialized() -> bool:
    """Returns whether `init` has been called, with no `shutdown` since."""
    return bool(_registered_sets)


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Registers a process set. Call it on all ranks, including non-members.

    Args:
        process_set: A `ProcessSet`, or its world ranks.

    Returns:
        The registered `ProcessSet`.

    Example:
        >>> even_ranks = hvd.add_process_set(range(0, hvd.size(), 2))
    """
    _require_initialized()
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    if registered := _find_registered_set(process_set.ranks):
        raise ValueError(f"a process set with the same ranks already exists: {registered}")
    _register_set(process_set, new_group(process_set.ranks))
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """Unregisters `process_set`. Returns False if it is the global set or is not registered."""
    _require_initialized()
    registered = _find_registered_set(process_set.ranks)
    if not process_set._groups or not registered or registered is global_process_set:
        return False
    _unregister_set(registered)
    process_set.process_set_id = process_set._groups = None
    return True


def rank() -> int:
    """Returns this process's rank, from 0 to `size() - 1`.

    Example:
        >>> shard = samples[hvd.rank() :: hvd.size()]
    """
    _require_initialized()
    return collectives.rank()


def size() -> int:
    """Returns the number of ranks.

    Example:
        >>> learning_rate = 0.01 * hvd.size()
    """
    _require_initialized()
    return collectives.size()


def local_rank() -> int:
    """Returns this rank's index among the ranks on its host.

    Example:
        >>> torch.cuda.set_device(hvd.local_rank())
    """
    _require_initialized()
    return collectives.local_rank()


def local_size() -> int:
    """Returns the number of ranks on this host."""
    _require_initialized()
    return collectives.local_size()


def cross_rank() -> int:
    """Returns this rank's index among the ranks that have the same `local_rank()`."""
    return _list_cross_ranks().index(rank())


def cross_size() -> int:
    """Returns the number of ranks that have the same `local_rank()` as this one."""
    return len(_list_cross_ranks())


def _list_cross_ranks() -> list[int]:
    index = local_rank()
    return [ranks[index] for ranks in get_world().host.ranks_by_host if len(ranks) > index]


def _require_initialized() -> None:
    if not _registered_sets:
        raise ValueError("Horovod has not been initialized; use hvd.init().")


def _find_registered_set(ranks: list[int]) -> ProcessSet | None:
    return next((candidate for candidate in _registered_sets if candidate.ranks == ranks), None)


def _register_set(process_set: ProcessSet, group: Group) -> None:
    # Named calls may stay pending across any other calls, so the matcher has a separate group.
    process_set._groups = group, CallMatcher(new_group(group.ranks))
    used_ids = {registered.process_set_id for registered in _registered_sets}
    process_set.process_set_id = next(n for n in itertools.count() if n not in used_ids)
    _registered_sets.append(process_set)


def _unregister_set(process_set: ProcessSet) -> None:
    _registered_sets.remove(process_set)
    process_set.process_set_id = process_set._groups = None


@contextmanager
def _swap_process_sets() -> Iterator[None]:
    """A job's own world begins with the global set alone, if the notebook has called `init`."""
    previous = [(process_set, vars(process_set).copy()) for process_set in _registered_sets]
    shutdown()
    try:
        if previous:
            init()
        yield
    finally:
        shutdown()
        for process_set, attributes in previous:
            vars(process_set).update(attributes)
            _registered_sets.append(process_set)


register_world_scope(_swap_process_sets)
