"""The calls that coordinate ranks without moving the user's data."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from nbdist.core import Fault
from nbdist.system.interrupts import InterruptGuard

from . import world as _world
from .group import Group, create_subgroup

_MAX_TIMEOUT_SECONDS = 1e9


def barrier(
    *, group: Group | None = None, timeout: float | None = None, name: str | None = None
) -> None:
    """Waits until all ranks have called it.

    Args:
        group: The ranks that take part. The default is the world.
        timeout: The maximum number of seconds to wait. By default there is no limit.
        name: A label that must be equal on all ranks, and appears in errors.

    Raises:
        PeerError: After `timeout`. The group cannot be used again until the next cell.

    Example:
        nbdist.barrier(name="checkpoint saved", timeout=60)
    """
    group = group or _world.current_world or _world.get_world()
    label = "barrier" if name is None else f"barrier({name!r})"
    try:
        if timeout is None and group.fast_path.barrier(label, None):
            return
    except Fault as fault:
        raise group.diagnose_fault(fault, label) from None
    _run_validated_barrier(group, timeout, label)


def _run_validated_barrier(group: Group, timeout: float | None, label: str) -> None:
    def validate_timeout() -> float | None:
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must be a non-negative number of seconds, got {timeout}")
        return None if timeout is None else min(float(timeout), _MAX_TIMEOUT_SECONDS)

    seconds = group.validate_arguments(validate_timeout)
    group.run_collective(lambda transport: transport.barrier(label, seconds), lambda: label)


def new_group(ranks: Iterable[int]) -> Group:
    """Creates a group to pass as `group=`. All its members must call this; other ranks may.

    Args:
        ranks: The members' world ranks, in any order.

    Returns:
        The group, with the attributes `ranks` (sorted), `size` and `rank`. On a rank that is not a
        member, `rank` is -1 and the group cannot be used.

    Example:
        group = nbdist.new_group([0, 1])
        if group.rank >= 0:
            total = nbdist.allreduce(1, group=group)
    """
    world = _world.get_world()
    members = sorted(map(world.validate_rank, ranks))
    if not members or len(set(members)) < len(members):
        raise ValueError(f"ranks must list at least one rank, and each only once, got {members}")
    return create_subgroup(world.host, members)


def join(*, group: Group | None = None) -> int:
    """Waits until all ranks have called it. Meanwhile, their allreduces exclude this rank.

    Afterwards, each wrapped optimizer has the weights and state of the last rank to join.

    Args:
        group: The ranks that take part. The default is the world.

    Returns:
        The last rank to join.

    Example:
        for batch in batches:  # their number may differ by rank
            mean_loss = nbdist.allreduce(compute_loss(batch), "mean")
        nbdist.join()
    """
    group = group or _world.get_world()

    def notify_listeners() -> dict[str, object]:
        listeners = dict(group.join_listeners)
        values = {name: listener.prepare_for_join() for name, listener in listeners.items()}
        return {name: value for name, value in values.items() if value is not None}

    attachment = group.validate_arguments(notify_listeners)
    group.wait_for_pending_calls()
    active = group.active_subgroup
    try:
        active.transport.barrier("join()", None)
        candidate = active.ranks[-1]
    except Fault as fault:
        active.handle_fault(fault, "join()", "join", attachment)
        candidate = -1  # other ranks are still running allreduces, so one of them will be last
    group.end_join()
    # A dropped listener may have been garbage-collected on only some ranks, so use the common ones.
    listeners = dict(group.join_listeners)
    gathered = group.exchange_objects((candidate, set(listeners)), "join()")
    candidates, names_by_rank = zip(*gathered, strict=True)
    last_rank: int = max(candidates)
    with InterruptGuard():  # a partly copied state would not show which rank got furthest
        for name in sorted(set.intersection(*names_by_rank)):
            listeners[name].synchronize_after_join(last_rank)
    return last_rank


@contextmanager
def rank_zero_first() -> Iterator[None]:
    """Runs a block on rank 0 first, and then on the other ranks. It must contain no collective.

    Returns:
        A context manager. If the block raises on rank 0, the other ranks raise `PeerError`.

    Example:
        with nbdist.rank_zero_first():
            dataset = MNIST("data", download=True)  # only rank 0 downloads
    """
    world = _world.get_world()
    if world.rank != 0:
        barrier(name="rank_zero_first")
        yield
        return
    try:
        yield
    except Exception as error:
        world.report_local_error(error)
        raise
    barrier(name="rank_zero_first")
