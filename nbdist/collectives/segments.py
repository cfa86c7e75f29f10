"""Creates files that the ranks of one host map as shared memory."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from nbdist.core import create_memory_file

_MAX_PAGE_BYTES = 65536


def round_up_to_pages(nbytes: int) -> int:
    """Rounds up to an offset at which a mapping can start on any processor."""
    return -(-nbytes // _MAX_PAGE_BYTES) * _MAX_PAGE_BYTES


@contextmanager
def open_shared_file(
    nbytes: int, is_leader: bool, broadcast_path: Callable[[str], str]
) -> Iterator[int]:
    """A collective that opens one new, zero-filled file on every rank, and yields its descriptor.

    Untouched pages use no memory. `broadcast_path` is a collective that returns the leader's
    argument once all ranks have called it.
    """
    with ExitStack() as stack:
        path = broadcast_path(stack.enter_context(_create_file(nbytes)) if is_leader else "")
        fd = os.open(path, os.O_RDWR)
        stack.callback(os.close, fd)
        broadcast_path("")  # the path must stay valid until all ranks have opened it
        yield fd


@contextmanager
def _create_file(nbytes: int) -> Iterator[str]:
    # A memfd has no name to leak, is not limited by /dev/shm, and is freed with its last mapping.
    fd = create_memory_file()
    with open(fd, "r+b") if fd >= 0 else tempfile.NamedTemporaryFile(prefix="nbdist-") as file:
        file.truncate(nbytes)
        yield f"/proc/{os.getpid()}/fd/{fd}" if fd >= 0 else file.name
