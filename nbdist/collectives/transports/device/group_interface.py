"""What the device transport needs from the group that it serves."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from ..base import HostTransport


class DeviceGroup(Protocol):
    """The members of `collectives.group.Group` that are used here, which documents them."""

    ranks: tuple[int, ...]
    rank: int
    size: int
    spans_hosts: bool
    transport: HostTransport

    @property
    def host(self) -> Any:
        """The `collectives.host.Host`, for the address and path of a store."""

    def validate_arguments[T](self, validate: Callable[[], T], /) -> T: ...

    def exchange_objects[T](self, value: T, label: str, /) -> list[T]: ...

    def open_shared_file(self, nbytes: int, label: str, /) -> AbstractContextManager[int]: ...
