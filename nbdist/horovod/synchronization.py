"""Horovod's synchronization functions: `poll`, `synchronize`, `barrier` and `join`."""

import time
from typing import Any

from nbdist import collectives
from nbdist.collectives.group import Group

from .matching import CallHandle, CallSignature, Request
from .state import ProcessSet, global_process_set

__all__ = ["barrier", "join", "poll", "synchronize"]


def poll(handle: CallHandle) -> bool:
    """Returns whether the asynchronous call that returned `handle` has completed or failed.

    Example:
        >>> is_done = hvd.poll(handle)
    """
    return handle.poll_completion()


def synchronize(handle: CallHandle) -> Any:
    """Waits for the call that returned `handle`, and returns its result or raises its error.

    Example:
        >>> mean_loss = hvd.synchronize(hvd.allreduce_async(loss))
    """
    return handle.wait()


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Waits until all ranks of `process_set` have called it. Asynchronous calls may be pending.

    Example:
        >>> hvd.barrier()
    """
    request = Request("barrier", None, CallSignature("barrier"), lambda _: None)
    process_set.matcher.run_request(request)


def join(device: int = -1) -> int:
    """Waits until all ranks have called it, and contributes zeros to their allreduces meanwhile.

    Args:
        device: Ignored; zeros for GPU tensors are created on this rank's GPU.

    Returns:
        The last rank to join.

    Example:
        >>> last_rank = hvd.join()  # after a loop whose number of batches differs by rank
    """
    arrival = time.time(), global_process_set.group.rank

    def find_last_rank(group: Group) -> int:
        return max(group.exchange_objects(arrival, "join"))[1]

    request = Request("join", None, CallSignature("join"), find_last_rank)
    call = global_process_set.matcher.submit_request(request)
    try:
        collectives.join(group=global_process_set.group)  # optimizers bypass the matcher
    except Exception as error:
        call.set_finished(error)  # otherwise this rank would still count as joined
    return int(call.wait())
