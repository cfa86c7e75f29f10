"""Names a full /dev/shm as the cause when a `multiprocessing` worker dies of it."""

import multiprocessing
import os
import shutil
import signal

from nbdist.compat.multiprocessing import (
    call_on_process_exit,
    call_on_queue_error,
    fail_pool_tasks_on_exit,
)

_ALLOCATION_FAILURE_EXIT_CODE = 128 + signal.SIGBUS
_TORCH_ALLOCATION_ERROR = "unable to allocate shared memory"

_unreported_exits: list[Exception] = []


def monitor_worker_exits() -> None:
    """Records those deaths, and keeps a `Pool` from waiting forever after one."""
    call_on_process_exit(_record_exit)
    fail_pool_tasks_on_exit(_create_exit_error)


def exit_on_allocation_failure() -> None:
    """Ends a worker whose queue drops a tensor, for which a DataLoader would wait forever."""

    def exit_worker(error: Exception) -> None:
        if multiprocessing.parent_process() and _TORCH_ALLOCATION_ERROR in str(error):
            os._exit(_ALLOCATION_FAILURE_EXIT_CODE)

    call_on_queue_error(exit_worker)


def explain_worker_exits(error: BaseException | None) -> None:
    """At the end of a job, adds the job's first such death as a note to its `error`."""
    if error is not None:
        multiprocessing.active_children()  # polls them
        if _unreported_exits and str(_unreported_exits[0]) != str(error):
            error.add_note(str(_unreported_exits[0]))
    _unreported_exits.clear()


def _record_exit(pid: int, exit_code: int) -> None:
    if error := _create_exit_error(pid, exit_code):
        _unreported_exits.append(error)


def _create_exit_error(pid: int, exit_code: int) -> Exception | None:
    if exit_code == -signal.SIGBUS:
        cause = "received SIGBUS, which usually means that /dev/shm is full"
    elif exit_code == _ALLOCATION_FAILURE_EXIT_CODE:
        cause = "could not allocate shared memory, because /dev/shm is full"
    else:
        return None
    return RuntimeError(
        f"worker process {pid} {cause} (its size is {shutil.disk_usage('/dev/shm').total >> 20} "
        "MiB). Enlarge it, for example with `docker run --shm-size=8g`, or reduce batch_size, "
        "num_workers or prefetch_factor."
    )
