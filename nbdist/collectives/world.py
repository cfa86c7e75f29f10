"""The world group of this process, from its first use to the process's exit.

`current_world` is the only source of the rank, the sizes and the default group that users see.
"""

import atexit
import functools
import os
import sys
import threading
import traceback
from contextlib import suppress
from typing import Any, NamedTuple

from nbdist.compat.torch_accelerator import call_on_accelerator_init
from nbdist.core import RankState
from nbdist.errors import NbdistError
from nbdist.system import accelerator, exit_status, script_rank
from nbdist.system.exit_status import PARENT_RANK_VARIABLE

from .executor import discard_async_calls, wait_for_async_calls
from .group import Group
from .host import Host
from .launch import detect_launch
from .shard_usage import describe_shard_misuse, pop_shard_usage

current_world: Group | None = None
"""The world group, once this process has joined it."""
join_forbidden_reason = ""
"""In a notebook's kernel, which must not join any world, the message of the error."""
_join_lock = threading.Lock()
get_launch = functools.cache(detect_launch)


class _Placement(NamedTuple):
    """A process's position in its world and on its host."""

    rank: int
    size: int
    local_rank: int
    local_size: int


def get_world() -> Group:
    """Returns the world group, and joins it on first use."""
    global current_world
    if current_world:  # without the lock, which a fork might inherit while it is held
        return current_world
    with _join_lock:
        if join_forbidden_reason:
            raise NbdistError(join_forbidden_reason)
        if not current_world:
            current_world = _join_world()
            if script_rank.is_script_rank():
                script_rank.start_supervision()
        return current_world


def forbid_joining(reason: str) -> None:
    """Makes every later use of the world in this process raise `NbdistError(reason)`."""
    global current_world, join_forbidden_reason
    current_world, join_forbidden_reason = None, reason


def rank() -> int:
    """Gets this process's rank. A rank's subprocess, such as a DataLoader worker, gets that rank.

    Returns:
        An integer from 0 to `size() - 1`.

    Example:
        shard = samples[nbdist.rank() :: nbdist.size()]
    """
    return (current_world or _get_placement()).rank


def size() -> int:
    """Gets the size of the world.

    Returns:
        The number of ranks, which is 1 under plain `python`.

    Example:
        batch_size = global_batch_size // nbdist.size()
    """
    return (current_world or _get_placement()).size


def local_rank() -> int:
    """Gets this process's index among the ranks on its host.

    Returns:
        An integer from 0 to `local_size() - 1`.

    Example:
        if nbdist.local_rank() == 0:
            copy_dataset_to_local_disk()
    """
    return (current_world or _get_placement()).local_rank


def local_size() -> int:
    """Gets the size of the world's part on this host.

    Returns:
        The number of ranks on this host.

    Example:
        worker_count = os.cpu_count() // nbdist.local_size()
    """
    return (current_world or _get_placement()).local_size


@functools.cache
def leave_world() -> None:
    """At the end of a script, releases waiting peers and then waits for them to exit. Runs once."""
    failed = hasattr(sys, "last_exc") or exit_status.failed_at_exit
    try:
        if not failed:
            wait_for_async_calls()
    except NbdistError:
        traceback.print_exc()
        failed = exit_status.failed_at_exit = True
    finally:
        if current_world:
            state = RankState.FAILED if failed else RankState.FINISHED
            current_world.host.state_table.end_job(state)
        discard_async_calls()
        reports = get_launch().wait_for_peers_at_exit(
            failed, None if failed else [pop_shard_usage()]
        )
    if script_rank.is_script_rank() and all(reports) and get_launch().rank == 0:
        usages = {rank: usage for rank, [usage] in enumerate(reports)}
        if misuse := describe_shard_misuse(usages):
            sys.stderr.write(f"nbdist: the script {misuse}\n")
            exit_status.failed_at_exit = True


def join_and_leave_world() -> None:
    """At the exit of a rank that has not joined, releases the peers that wait for it to join."""
    with suppress(NbdistError):  # the launch is unusable, which the peers detect too
        get_world()
        leave_world()


def format_placement(world: Group) -> str:
    """Returns the value of `PARENT_RANK_VARIABLE`, from which subprocesses read their placement."""
    return " ".join(str(getattr(world, name)) for name in _Placement._fields)


def _get_placement() -> Group | _Placement:
    """For a process that has not joined a world. A rank's subprocess inherits the rank's values."""
    if PARENT_RANK_VARIABLE in os.environ and not join_forbidden_reason:
        return _Placement(*map(int, os.environ[PARENT_RANK_VARIABLE].split()))
    return get_world()


def _join_world() -> Group:
    if PARENT_RANK_VARIABLE in os.environ:
        raise NbdistError(
            f"this process was started by a rank ({PARENT_RANK_VARIABLE} is set), but is not one. "
            "Make collective calls in the rank itself."
        )
    host = Host(get_launch())
    world = Group(host, range(host.size), host.create_world_transport())
    if world.size > 1:
        os.environ[PARENT_RANK_VARIABLE] = format_placement(world)
        call_on_accelerator_init(functools.partial(accelerator.select_device, world.local_rank))
        previous_excepthook = sys.excepthook

        def release_peers(*exception: Any) -> None:  # atexit would first wait for other threads
            host.state_table.end_job(RankState.FAILED)
            previous_excepthook(*exception)

        sys.excepthook = release_peers
    atexit.register(leave_world)
    os.register_at_fork(after_in_child=lambda: atexit.unregister(leave_world))
    return world
