"""Gives a rank's `multiprocessing` workers the notebook's `__main__`, which they cannot import.

A worker that lacks a name requests it from a thread of the rank, once. As in a fork, its variables
are its own from then on.
"""

import builtins
import os
import sys
import threading
from contextlib import suppress
from multiprocessing import AuthenticationError, connection, current_process
from types import ModuleType
from typing import Any

from nbdist.compat.multiprocessing import (
    call_before_process_start,
    edit_preparation_data,
    set_reducer_override,
)

from .receiver import Namespace, get_main_namespace
from .worker_failures import exit_on_allocation_failure, monitor_worker_exits
lazy from .worker_pickling import (  # NumPy must load after the environment is set
    create_placeholder_class,
    dump_for_worker,
    load_in_worker,
    reduce_in_rank,
    reduce_in_worker,
)

type _ServerAddress = tuple[str, bytes]
"""The socket's path, and the authentication key."""

_server_address: _ServerAddress | None = None
_server_lock = threading.Lock()
_is_worker = False


def enable_workers() -> None:
    """Call it once, in a rank. The server starts with the first worker."""
    set_reducer_override(reduce_in_rank)
    call_before_process_start(_ensure_server)
    edit_preparation_data(_add_worker_setup)
    os.register_at_fork(after_in_child=lambda: _install_worker_main(get_main_namespace()))
    monitor_worker_exits()
    exit_on_allocation_failure()


def _ensure_server() -> None:
    """Starts a new server if the socket is missing, as after a cleanup of TMPDIR."""
    global _server_address
    if _is_worker:
        return
    with _server_lock:
        if _server_address is None or not os.path.exists(_server_address[0]):
            key = bytes(current_process().authkey)
            listener = connection.Listener(backlog=128, authkey=key)
            _server_address = str(listener.address), key
            threading.Thread(
                target=_serve_variables, args=(listener,), name="nbdist workers", daemon=True
            ).start()


def _serve_variables(listener: connection.Listener) -> None:
    while True:
        # A worker may be terminated at any time.
        with suppress(OSError, EOFError, AuthenticationError), listener.accept() as client:
            client.send(_pickle_variable(*client.recv()))


def _pickle_variable(name: str, excluded_names: set[str]) -> bytes | str | None:
    """Returns the pickle, the text of an error, or None if `name` is not defined."""
    if name not in get_main_namespace():
        return None
    try:
        return dump_for_worker(get_main_namespace()[name], excluded_names)
    except Exception as error:
        return str(error)


def _add_worker_setup(data: dict[str, Any]) -> None:
    data.pop("init_main_from_name", None)
    data.pop("init_main_from_path", None)
    data["sys_path"] = sys.path.copy()  # in which "" has not become the initial directory
    data["nbdist"] = _WorkerSetup()


class _WorkerSetup:
    """Unpickling it sets up a new interpreter."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _set_up_worker, (dict(os.environ), _server_address)


def _set_up_worker(environment: dict[str, str], server_address: _ServerAddress | None) -> None:
    global _server_address
    os.environ.clear()  # the variables are those from when the forkserver started
    os.environ.update(environment)
    _server_address = server_address
    edit_preparation_data(_add_worker_setup)
    exit_on_allocation_failure()
    _install_worker_main({"__name__": "__main__", "__builtins__": builtins})


def _install_worker_main(namespace: Namespace) -> None:
    global _is_worker
    if _server_address:
        _is_worker = True
        set_reducer_override(reduce_in_worker)
        sys.modules["__main__"] = sys.modules["__mp_main__"] = _create_main_module(
            namespace, _server_address
        )


def _create_main_module(namespace: Namespace, server_address: _ServerAddress) -> ModuleType:
    """A forked worker must keep the rank's dict, which is the globals of its functions."""

    class WorkerMainModule(ModuleType):
        __dict__ = property(lambda _: namespace)

        def __setattr__(self, name: str, value: Any) -> None:
            namespace[name] = value

        def __getattr__(self, name: str) -> Any:
            return namespace[name] if name in namespace else _fetch_variable(server_address, name)

    return WorkerMainModule("__main__")


def _fetch_variable(server_address: _ServerAddress, name: str) -> Any:
    namespace, reply = get_main_namespace(), None
    if not name.startswith("__"):  # libraries probe every module for names such as `__file__`
        with connection.Client(server_address[0], authkey=server_address[1]) as server:
            server.send((name, set(namespace)))
            reply = server.recv()
    if reply is None:
        raise AttributeError(f"module '__main__' has no attribute {name!r}")
    if isinstance(reply, str):
        return create_placeholder_class(name, reply)
    try:
        value = load_in_worker(reply)
    except Exception as error:
        return create_placeholder_class(name, repr(error))
    return namespace.setdefault(name, value)
