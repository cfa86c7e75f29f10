"""The registry of state that several ranks replicate, such as a model under data-parallel training.

Each rank reports its replicas' statuses with a job's result. After a failed job, or if they differ,
the supervisor has the next job on those ranks begin with `synchronize_replicas`.
"""

import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple, Protocol

from nbdist.errors import PeerError
from nbdist.system.scoped_state import suspend_mappings

from .group import Group, create_subgroup
from .world import get_world


class ReplicaName(NamedTuple):
    """Equal on all ranks that created the replica, without communication."""

    job_id: int
    sequence_number: int
    """Among the replicas whose other fields are equal."""
    label: str
    creator_ranks: tuple[int, ...]
    """Empty if they were unknown at the time."""


class ReplicaKey(NamedTuple):
    name: ReplicaName
    ranks: tuple[int, ...]


class ShardedStatus(NamedTuple):
    """What can be compared of a model of which each rank holds only a shard."""

    holder_ranks: tuple[int, ...]
    """The ranks that hold the same shard as this one."""
    checksums: Mapping[tuple[int, ...], int]
    """Of the tensors that several ranks replicate, by those ranks."""
    ignored_checksum: int
    """Of the parameters that the sharding ignores, which may differ by design."""


class ReplicaStatus(NamedTuple):
    """One rank's replica. The fields before `checksum` are in order of priority as the source."""

    is_complete: bool
    """False if an update or a synchronization was cut short."""
    modified_job_id: int
    update_count: int
    write_count: int
    """The number of in-place writes to the weights in job `modified_job_id`."""
    checksum: int | None
    """Of the weights. None if it was not requested, or if they may differ by design."""
    sharded: ShardedStatus | None = None
    """None if no checksum was requested, or if the model is not sharded."""


type Statuses = Mapping[int, ReplicaStatus]
"""By rank."""


class SynchronizableReplica(Protocol):
    get_owner: Callable[[], object]
    """A weak reference to the user's object that holds the state."""

    @property
    def ranks(self) -> tuple[int, ...]: ...

    def get_progress(self) -> tuple[bool, int]:
        """Returns whether the last update was completed, and the number of updates."""

    def get_status(self, with_checksum: bool) -> ReplicaStatus: ...

    def recover_state(self, statuses: Statuses, group: Group) -> None:
        """Makes the replicas equal and ready for another step. A collective."""


_replicas = weakref.WeakValueDictionary[ReplicaName, SynchronizableReplica]()
_creation_counts = Counter[tuple[int, str, tuple[int, ...]]]()


def register_replica(replica: SynchronizableReplica, label: str, ranks: tuple[int, ...]) -> None:
    """Tracks `replica` for as long as it exists. `label` names it in messages."""
    job_id = get_world().host.state_table.job_id
    _creation_counts[job_id, label, ranks] += 1
    _replicas[ReplicaName(job_id, _creation_counts[job_id, label, ranks], label, ranks)] = replica


def unregister_replica(replica: SynchronizableReplica) -> None:
    """For one that is no longer in use, which a traceback or a cycle may keep alive."""
    for name, registered in list(_replicas.items()):
        if registered is replica:
            del _replicas[name]


def suspend_replicas() -> AbstractContextManager[None]:
    """The block sees only its own replicas, and no later job reports or recovers those."""
    return suspend_mappings(_replicas, _creation_counts)


def list_replicas() -> Iterator[SynchronizableReplica]:
    return (replica for _, replica in _list_replicas())


def list_replica_owners() -> list[object]:
    return [replica.get_owner() for _, replica in _list_replicas()]


def _list_replicas() -> Iterator[tuple[ReplicaName, SynchronizableReplica]]:
    """Yields each live replica, whose owner stays alive until the next is requested."""
    for name, replica in list(_replicas.items()):
        if (_owner := replica.get_owner()) is not None:
            yield name, replica


def count_updates() -> int:
    return sum(replica.get_progress()[1] for _, replica in _list_replicas())


def collect_statuses(with_checksums: bool) -> dict[ReplicaKey, ReplicaStatus]:
    statuses = {}
    for name, replica in _list_replicas():
        with _unregister_on_error(name):
            if replica.ranks:
                statuses[ReplicaKey(name, replica.ranks)] = replica.get_status(with_checksums)
    return statuses


def synchronize_replicas(keys: Sequence[ReplicaKey]) -> None:
    """A collective of the ranks of each key, which all get `keys` in the same order."""
    world = get_world()
    # Replicas may share weights. So all statuses are read before any is overwritten, and the newest
    # replica, which is the likeliest to be in use, selects the source first.
    keys = [key for key in reversed(keys) if world.rank in key.ranks]
    local_statuses = {key: _read_status(key) for key in keys}
    for ranks, ranks_keys in itertools.groupby(keys, lambda key: key.ranks):
        group = world if ranks == world.ranks else create_subgroup(world.host, ranks)
        for key in ranks_keys:
            with _unregister_on_error(key.name):
                _synchronize_replica(_replicas.get(key.name), local_statuses[key], group)


def synchronize_replica(replica: SynchronizableReplica | None, group: Group) -> None:
    """Recovers one replica within a job, unless a rank has none. A collective."""
    _synchronize_replica(replica, replica.get_status(True) if replica else None, group)


def select_source_rank(statuses: Statuses) -> int:
    """Returns the rank with the most recent complete state, or of several the lowest."""
    return max(sorted(statuses), key=lambda rank: statuses[rank][:-2])


def have_different_weights(statuses: Statuses) -> bool:
    checksums = {status.checksum for status in statuses.values()}
    if None not in checksums:
        return len(checksums) > 1
    parts = {
        part
        for status in statuses.values()
        if status.sharded
        for part in status.sharded.checksums.items()
    }
    return len(parts) > len(dict(parts))  # the same holders have several checksums


def have_diverged(statuses: Statuses) -> bool:
    return (
        have_different_weights(statuses)
        or len({status.update_count for status in statuses.values()}) > 1
        or not all(status.is_complete for status in statuses.values())
    )


def _read_status(key: ReplicaKey) -> ReplicaStatus | None:
    replica = _replicas.get(key.name)
    owner = replica and replica.get_owner()
    with _unregister_on_error(key.name):
        if replica and owner is not None and replica.ranks == key.ranks:
            return replica.get_status(True)
    return None


def _synchronize_replica(
    replica: SynchronizableReplica | None, status: ReplicaStatus | None, group: Group
) -> None:
    # A replica that the user has dropped may have been garbage-collected on only some ranks.
    owner = replica and replica.get_owner()
    status = None if owner is None else status
    gathered = zip(group.ranks, group.exchange_objects(status, "recovery"), strict=True)
    statuses = {rank: status for rank, status in gathered if status}
    if replica and len(statuses) == group.size:
        replica.recover_state(statuses, group)


@contextmanager
def _unregister_on_error(name: ReplicaName) -> Iterator[None]:
    """Otherwise the same error would fail every later job, including one that drops the model."""
    try:
        yield
    except PeerError:
        raise
    except Exception as error:
        if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
            error.add_note(
                f"This happened while making the ranks' replicas of {name.label} equal. Free "
                f"memory in a cell with `--ranks {get_world().rank}`, and then run this cell again."
            )
            raise
        _replicas.pop(name, None)
        error.add_note(
            f"This happened while comparing the ranks' replicas of {name.label}, which is no "
            "longer done. Wrap it again before you train it."
        )
        raise
