"""The key-value store through which torch's own process groups connect."""

import functools
import socket
import uuid

from torch.distributed import FileStore, PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

from nbdist.system.environment import set_network_interface

from .group_interface import DeviceGroup

_CALL_NAME = "the start of a process group"


def create_store(group: DeviceGroup) -> Store:
    """A collective. On one host the store is a file, which opens no port."""
    host = group.host
    if host.is_single_machine:
        set_network_interface()
    if not group.spans_hosts:
        prefix = group.exchange_objects(uuid.uuid4().hex, _CALL_NAME)[0]
        return PrefixStore(prefix, _open_file_store(host.store_path))
    if group.rank > 0:
        return TCPStore(*group.exchange_objects(("", 0), _CALL_NAME)[0])
    listener = socket.create_server((host.address if host.is_single_machine else "", 0))
    address = host.address, listener.getsockname()[1]
    store = TCPStore(
        *address, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    group.exchange_objects(address, _CALL_NAME)
    return store


@functools.cache
def _open_file_store(path: str) -> Store:
    """Once, since each new `FileStore` extends the file and reads all of it."""
    return FileStore(path, -1)
