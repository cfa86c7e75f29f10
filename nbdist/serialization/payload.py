"""Transfers named objects between the kernel and the ranks.

A small payload is embedded in a message. A large one is streamed through a socket, directly from
the source arrays into the destination arrays. It is sent only once: the first rank reads it and
broadcasts it to the other ranks.
"""

import io
import mmap
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from nbdist.errors import ClusterError

from . import pickling
from .storages import allocate_storage_buffer
from .streams import CHUNK_BYTES, Endpoint, open_stream, serve_stream

type _ErrorGetter = Callable[[Any], str | None]

_MAX_INLINE_BYTES = 1 << 16


@dataclass
class SerializedPayload:
    """Pickled objects: either their bytes, or the address from which to read them."""

    parts: list[tuple[int, bool]]
    """(nbytes, is_storage) of each out-of-band buffer, and last of the pickle itself."""
    content: bytes = b""
    """The concatenated parts of a small payload."""
    address: str = ""
    """The sender's socket, for a large payload."""

    def deserialize_objects(
        self,
        *,
        get_device: Callable[[], Any] | None = None,
        is_reader: bool = True,
        broadcast_chunk: Callable[[Any], object] | None = None,
    ) -> dict[str, Any]:
        """Returns the objects by name.

        Args:
            get_device: Gives the device for tensors that were on a GPU. By default, the CPU.
            is_reader: Whether this process reads from the sender. Only one receiver does.
            broadcast_chunk: A collective that copies the reader's chunk into the other receivers'.
        """
        *buffers, pickle_data = parts = [
            allocate_storage_buffer(nbytes) if is_storage else np.empty(nbytes, np.uint8)
            for nbytes, is_storage in self.parts
        ]
        with ExitStack() as stack:
            source = self._open_source(stack) if is_reader else None
            for part in (np.frombuffer(part, np.uint8) for part in parts):
                for chunk in np.split(part, range(CHUNK_BYTES, len(part), CHUNK_BYTES)):
                    if not source:
                        chunk[:: mmap.PAGESIZE] = 0  # fault in the pages while the reader reads
                    elif source.readinto(chunk) < len(chunk):
                        raise ClusterError(
                            "the sender disconnected before all objects were received; "
                            "check `%distributed status`, and repeat the transfer"
                        )
                    if broadcast_chunk:
                        broadcast_chunk(chunk)
        objects: dict[str, Any] = pickling.loads(memoryview(pickle_data), buffers, get_device)
        return objects

    def _open_source(self, stack: ExitStack) -> Any:
        if not self.address:
            return io.BytesIO(self.content)
        return stack.enter_context(open_stream(self.address))


@contextmanager
def serialize_objects(
    objects: Mapping[str, Any], endpoint: Endpoint, *, is_push: bool = False
) -> Iterator[SerializedPayload]:
    """Pickles `objects` together, which preserves the references that they share.

    A large payload is served at `endpoint`. It can be read once, before the context exits.
    With `is_push`, a function's unpicklable globals are omitted, as the ranks may have their own.

    Raises:
        TypeError: An object cannot be pickled. The message names it.
    """
    try:
        parts, buffers = _pickle_objects(dict(objects))
    except Exception as error:
        get_global_error = _get_pickling_error if is_push else lambda _: None
        for name, value in objects.items():
            if reason := _get_pickling_error(value, get_global_error):
                raise TypeError(f"{name} cannot be pickled: {reason}") from None
        if not is_push:
            raise TypeError(f"{', '.join(objects)} cannot be pickled: {error}") from None
        parts, buffers = _pickle_objects(dict(objects), get_global_error)
    if sum(nbytes for nbytes, _ in parts) <= _MAX_INLINE_BYTES:
        yield SerializedPayload(parts, b"".join(buffers))
    else:
        with serve_stream(buffers, endpoint) as address:
            yield SerializedPayload(parts, address=address)


def _pickle_objects(
    objects: dict[str, Any], get_global_error: _ErrorGetter = lambda _: None
) -> tuple[list[tuple[int, bool]], list[Any]]:
    """Returns `SerializedPayload.parts`, and the buffers to send in that order."""
    buffers: list[pickle.PickleBuffer] = []
    pickle_chunks: list[Any] = []
    pickler = pickling.Pickler(SimpleNamespace(write=pickle_chunks.append), buffers.append)
    pickler.named_object_ids = set(map(id, objects.values()))
    pickler.function_reducer.get_global_error = get_global_error
    pickler.dump(objects)
    parts = [(buffer.raw().nbytes, id(buffer) in pickler.storage_buffer_ids) for buffer in buffers]
    parts.append((sum(memoryview(chunk).nbytes for chunk in pickle_chunks), False))
    return parts, [*(buffer.raw() for buffer in buffers), *pickle_chunks]


def _get_pickling_error(
    value: Any, get_global_error: _ErrorGetter = lambda _: "omitted"
) -> str | None:
    """Why `value` cannot be pickled. By default, the globals of its functions are ignored."""
    try:
        _pickle_objects({"value": value}, get_global_error)
    except Exception as error:
        return str(error) or type(error).__name__
    return None
