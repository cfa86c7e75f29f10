"""Collectives on byte strings whose lengths the receivers do not know in advance."""

import struct

import numpy as np

from .transports.base import Array, Transport

_INLINE_BYTES = 1016
_PREFIX = struct.Struct(f"q{_INLINE_BYTES}s")  # the length, and the first bytes


def allgather_bytes(transport: Transport, data: bytes, label: str) -> list[Array]:
    """Returns each rank's `data`, as byte arrays."""
    lengths, concatenated = transport.allgather(
        [np.array(len(data)), np.frombuffer(data, np.uint8)], label
    )
    return np.split(concatenated, lengths.cumsum()[:-1])


def broadcast_bytes(transport: Transport, data: bytes, root: int, label: str) -> memoryview:
    """Returns the root's `data`. Other ranks pass `b""`. Short data takes only one call."""
    prefix = bytearray(_PREFIX.pack(len(data), data))
    transport.broadcast(np.frombuffer(prefix, np.uint8), root, True, label)
    length, inline_data = _PREFIX.unpack(prefix)
    if length <= _INLINE_BYTES:
        return memoryview(inline_data[:length])
    array = np.frombuffer(data, np.uint8) if data else np.empty(length, np.uint8)
    transport.broadcast(array, root, True, label)
    return array.data
