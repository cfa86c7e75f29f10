"""Patches torch's rendezvous, so that a user's own `init_process_group` opens no public port.

Whatever MASTER_ADDR says, `TCPStore` listens on every interface unless it is given a listening
socket. `init_process_group` has no option for that, so this replaces the name `TCPStore` in
`torch.distributed.rendezvous`.
"""

import socket
from contextlib import suppress
from types import ModuleType
from typing import Any

from nbdist.system.import_hook import call_after_import


def bind_local_stores_to_loopback() -> None:
    """Makes a store whose host is localhost listen only there. Does not import torch."""
    call_after_import("torch.distributed.rendezvous", _replace_store_class)


def _replace_store_class(rendezvous: ModuleType) -> None:
    store_class = rendezvous.TCPStore

    def create_store(
        host_name: str,
        port: int,
        world_size: int | None = None,
        is_master: bool = False,
        *args: Any,
        **options: Any,
    ) -> Any:
        if is_master and host_name in ("127.0.0.1", "localhost"):
            with suppress(OSError):  # the port is in use, maybe by a store that torch will share
                options["master_listen_fd"] = socket.create_server(("127.0.0.1", port)).detach()
        return store_class(host_name, port, world_size, is_master, *args, **options)

    vars(rendezvous)["TCPStore"] = create_store
