"""Keeps a copy of a payload, which can then be served repeatedly without its sender."""

import mmap
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from nbdist.errors import ClusterError
from nbdist.system.interrupts import InterruptGuard

from .payload import SerializedPayload
from .streams import CHUNK_BYTES, Endpoint, open_stream, serve_stream


class StoredPayload:
    """A large payload is stored in an unlinked temporary file, which a crash cannot leak."""

    def __init__(self, payload: SerializedPayload, interrupts: InterruptGuard) -> None:
        self._payload = payload
        self._content = _copy_stream(payload, interrupts) if payload.address else None

    @contextmanager
    def serve_payload(self, endpoint: Endpoint) -> Iterator[SerializedPayload]:
        """The payload can be read once, before the context exits."""
        if self._content is None:
            yield self._payload
        else:
            with serve_stream([self._content], endpoint) as address:
                yield SerializedPayload(self._payload.parts, address=address)


def _copy_stream(payload: SerializedPayload, interrupts: InterruptGuard) -> mmap.mmap:
    total_bytes = sum(nbytes for nbytes, _ in payload.parts)
    try:
        with tempfile.TemporaryFile() as file, open_stream(payload.address) as stream:
            while remaining_bytes := total_bytes - file.tell():
                interrupts.raise_if_interrupted()
                if not file.write(stream.read(min(remaining_bytes, CHUNK_BYTES))):
                    raise ConnectionError("the sender disconnected")
            file.flush()
            return mmap.mmap(file.fileno(), total_bytes, access=mmap.ACCESS_READ)
    except OSError as error:
        raise ClusterError(
            f"could not save {total_bytes:,} bytes of variables in {tempfile.gettempdir()} "
            f"({error}). Free space there, or load the data inside the job."
        ) from None
