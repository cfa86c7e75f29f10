"""The controller process: ipyparallel's relay of messages between the kernel and the ranks.

A watchdog thread runs the heartbeat server, if there are remote ranks, and removes the cluster's
processes and directory if the kernel dies.
"""

import json
import os
import secrets
import shutil
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path

import psutil
from traitlets.config import Config

from nbdist.compat.ipyparallel_import import import_scheduler_without_numpy, skip_launcher_search
from nbdist.engine.files import (
    EXIT_HANDLER_TIMEOUT_SECONDS,
    READY_FILE,
    SHUTDOWN_REQUEST_FILE,
    STOPPING_FILE,
)
from nbdist.engine.process_tree import kill_processes, list_process_trees
from nbdist.system.garbage_collector import pause_collection

from .heartbeat_server import HeartbeatServer

_KERNEL_POLL_SECONDS = 0.25
_CONTROLLER_OPTIONS = {
    "use_threads": True,
    "db_class": "NoDB",
    "broadcast_scheduler_depth": 0,
    "log_level": "ERROR",
    "location": "127.0.0.1",
}


def main(
    directory: Path,
    kernel_pid: int,
    launcher_pid: int,
    heartbeat_port: int | None = None,
    heartbeat_secret_key: str = "",
) -> None:
    """Runs the controller until the cluster stops.

    Args:
        directory: The cluster's private directory.
        kernel_pid: The parent process, whose death stops the cluster.
        launcher_pid: The root of the ranks' process tree.
        heartbeat_port: The heartbeat server's port, or None if all ranks are on this host.
        heartbeat_secret_key: The heartbeat server's CurveZMQ key.
    """
    skip_launcher_search()
    with pause_collection():
        import_scheduler_without_numpy()
        from nbdist.compat.ipyparallel_controller import RelayController, UnixSocketController
    if heartbeat_port is None:
        server = None
        controller = UnixSocketController.instance(
            transport="ipc", ip=str(directory / "socket"), **_CONTROLLER_OPTIONS
        )
    else:
        server = HeartbeatServer(directory, heartbeat_port, heartbeat_secret_key)
        # Connecting requires the controller's key, which only the heartbeat server distributes.
        config = Config(Session={"key": secrets.token_hex(32).encode()})
        controller = RelayController.instance(
            config=config, ip="0.0.0.0", enable_curve=True, **_CONTROLLER_OPTIONS
        )
    launchers = []
    with suppress(psutil.NoSuchProcess):
        launchers.append(psutil.Process(launcher_pid))
    threading.Thread(
        target=_run_watchdog, args=(directory, kernel_pid, launchers, server), daemon=True
    ).start()
    controller.initialize([f"--ipython-dir={directory}", f"--profile-dir={directory}"])
    controller.loop.add_callback((directory / READY_FILE).touch)
    controller.start()


def _run_watchdog(
    directory: Path,
    kernel_pid: int,
    launchers: list[psutil.Process],
    server: HeartbeatServer | None,
) -> None:
    """Exits this process once the kernel has died or requested a shutdown."""
    try:
        while os.getppid() == kernel_pid and not (directory / SHUTDOWN_REQUEST_FILE).exists():
            _run_tick(server)
        if os.getppid() != kernel_pid:
            _wait_for_stopping_ranks(directory, server)
        if server:
            server.shut_down_monitors()
        if os.getppid() != kernel_pid:
            kill_processes(list_process_trees(launchers))
            shutil.rmtree(directory, ignore_errors=True)
    except Exception:
        traceback.print_exc()
    os._exit(0)


def _wait_for_stopping_ranks(directory: Path, server: HeartbeatServer | None) -> None:
    """Jupyter kills a kernel that shuts down slowly, while its ranks run their exit handlers."""
    try:
        pids = dict(json.loads((directory / STOPPING_FILE).read_text()))
    except OSError:  # the kernel was not stopping the cluster
        return
    deadline = time.monotonic() + EXIT_HANDLER_TIMEOUT_SECONDS
    while time.monotonic() < deadline and (
        pids.keys() - server.exited_ranks if server else any(map(psutil.pid_exists, pids.values()))
    ):
        _run_tick(server)


def _run_tick(server: HeartbeatServer | None) -> None:
    if server:
        server.run_tick()
    else:
        time.sleep(_KERNEL_POLL_SECONDS)
