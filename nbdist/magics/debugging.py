"""Makes `%debug` and `%pdb on` open on the failed rank, if the latest error came from one."""

import sys
from traceback import walk_tb
from typing import Any

from nbdist.cluster import Cluster
from nbdist.cluster.current import current_cluster
from nbdist.compat.ipython import patch_post_mortem
from nbdist.errors import CellError, NbdistError
from nbdist.supervisor import failures


def register_debugger(shell: Any) -> None:
    patch_post_mortem(shell, _debug_failed_rank)
    failures.debug_command = "%debug"


def _debug_failed_rank() -> bool:
    """Returns False if the latest error is the kernel's own."""
    error = getattr(sys, "last_exc", None)
    if not isinstance(error, CellError | failures.Interrupt):
        return False
    if (rank := failures.select_debug_rank(error.failures)) is None:
        if isinstance(error, CellError):  # the kernel's traceback ends in nbdist's frames
            print("Cannot debug: no rank has the frames of this failure.", file=sys.stderr)
        return isinstance(error, CellError)
    try:
        if not (cluster := _find_cluster(error)):
            raise NbdistError("the cluster has been stopped")
        cluster.debug(rank)
    except NbdistError as debugger_error:  # raising it would replace the error being debugged
        print(f"Cannot debug rank {rank}: {debugger_error}", file=sys.stderr)
    return True


def _find_cluster(error: BaseException) -> Cluster | None:
    """Returns the cluster whose method raised `error`. A background cell has no such frame."""
    owners = (frame.f_locals.get("self") for frame, _ in walk_tb(error.__traceback__))
    return next((owner for owner in owners if isinstance(owner, Cluster)), current_cluster())
