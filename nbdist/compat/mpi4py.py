"""Replaces `mpi4py.MPI.COMM_WORLD` in a job whose world is only some of MPI's processes.

A call on the real one would wait for ranks outside the job, beyond the reach of an interrupt, or
pair with the call of another job. Earlier code may have saved the object, as in `comm =
MPI.COMM_WORLD`, so its handle is overwritten too, through mpi4py's `_addressof` and `_sizeof`.
"""

import ctypes
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

from nbdist.errors import NbdistError
from nbdist.system.scoped_state import replace_attributes

_REMEDY = "Use nbdist's collectives, such as nbdist.allreduce, or torch.distributed"


class _PlacementOnlyComm:
    """Answers the queries by which libraries detect MPI, and refuses all communication."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.Get_rank, self.Get_size = lambda: rank, lambda: size

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise NbdistError(
            f"MPI.COMM_WORLD.{name} is refused: that communicator has all of the cluster's ranks, "
            f"and this trial or task has only {self.size}. {_REMEDY}"
        )


@contextmanager
def restrict_comm_world(rank: int, size: int) -> Iterator[None]:
    """In the block, `MPI.COMM_WORLD` has `size` ranks, of which this process is `rank`."""
    from mpi4py import MPI

    with ExitStack() as stack:
        if not MPI.Is_finalized() and size < MPI.COMM_WORLD.size:
            source = MPI.COMM_SELF if size == 1 else MPI.COMM_NULL
            stack.enter_context(_replace_handle(MPI.COMM_WORLD, source))
            if size > 1:
                comm = _PlacementOnlyComm(rank, size)
                stack.enter_context(replace_attributes(MPI, COMM_WORLD=comm))
        yield


@contextmanager
def _replace_handle(comm: Any, source: Any) -> Iterator[None]:
    from mpi4py import MPI

    address, byte_count = MPI._addressof(comm), MPI._sizeof(comm)
    original = ctypes.string_at(address, byte_count)
    ctypes.memmove(address, MPI._addressof(source), byte_count)
    try:
        yield
    finally:
        ctypes.memmove(address, original, byte_count)


def explain_null_comm(error: BaseException) -> None:
    """Adds a note to the `error` of a call on a saved `MPI.COMM_WORLD`."""
    from mpi4py import MPI

    is_restricted = isinstance(MPI.COMM_WORLD, _PlacementOnlyComm)
    if is_restricted and isinstance(error, MPI.Exception) and error.error_class == MPI.ERR_COMM:
        error.add_note(
            "A saved MPI.COMM_WORLD has all of the cluster's ranks, and so is invalid in a trial "
            f"or task. {_REMEDY}."
        )
