"""The wire format of point-to-point messages: a header, and then a list of arrays.

Each direction between two ranks has a pair group, on which the sender broadcasts. The functions
here bypass that group's executor, so the caller must hold the direction's lock.
"""

import pickle
from typing import NamedTuple

import numpy as np

from nbdist.core import Fault

from .byte_transfers import broadcast_bytes
from .group import Group, get_pair_group
from .host import Host
from .operands import DTYPES_BY_CODE
from .profiler_events import MESSAGE_LABEL
from .transports.base import Array

type Tag = tuple[int, int]
"""A number that identifies the sender's process group, and the user's tag."""


class Header(NamedTuple):
    """What a receiver needs to match a message and to allocate its arrays."""

    source: int
    tag: Tag
    specs: list[tuple[str, tuple[int, ...]]]
    """Each array's `dtype.char` and shape."""
    metadata: bytes

    def allocate_arrays(self) -> list[Array]:
        return [np.empty(shape, DTYPES_BY_CODE[code]) for code, shape in self.specs]


def get_direction_group(host: Host, source: int, destination: int) -> Group:
    """Returns the group for messages from `source` to `destination`, of which this rank is one."""
    peer = destination if source == host.rank else source
    return get_pair_group(host, peer, 1 + (source < destination))


def write_message(host: Host, to: int, tag: Tag, arrays: list[Array], metadata: bytes) -> None:
    group = get_direction_group(host, host.rank, to)
    header = pickle.dumps((tag, [(array.dtype.char, array.shape) for array in arrays], metadata))
    try:
        broadcast_bytes(group.transport, header, host.rank, MESSAGE_LABEL)
        group.transport.broadcast(arrays, host.rank, True, MESSAGE_LABEL)
    except Fault as fault:
        raise group.diagnose_fault(fault, f"send(to={to})") from None


def read_header(group: Group, source: int) -> Header:
    try:
        return Header(
            source, *pickle.loads(broadcast_bytes(group.transport, b"", source, MESSAGE_LABEL))
        )
    except Fault as fault:
        raise group.diagnose_fault(fault, f"recv(source={source})") from None


def read_arrays(group: Group, source: int, arrays: list[Array]) -> None:
    """Fills `arrays`, which must match the specs in the header that was just read."""
    try:
        group.transport.broadcast(arrays, source, True, MESSAGE_LABEL)
    except Fault as fault:
        raise group.diagnose_fault(fault, f"recv(source={source})") from None
