"""The entry point of a process that mpiexec started: forks a rank, which joins MPI and serves jobs.

The module-level imports run before the fork and stay in the rank monitor's memory. Anything that
loads NumPy or MPI is therefore imported inside a function.
"""

import atexit
import json
import os
import time
from pathlib import Path

from nbdist.compat.ipyparallel_import import import_debugger_without_debugpy, skip_launcher_search
from nbdist.compat.torch_import import LARGE_TORCH_MODULES
from nbdist.compat.torch_store import bind_local_stores_to_loopback
from nbdist.system.environment import (
    HOST_ADDRESS_VARIABLE,
    build_torchrun_variables,
    get_launcher_rank,
    set_network_interface,
)
from nbdist.system.exit_status import exit_if_failed
from nbdist.system.garbage_collector import pause_collection
from nbdist.system.import_hook import wrap_import
from nbdist.system.network import find_free_port, get_interface_by_address
from nbdist.system.script_rank import exit_with_parent

from .files import ENGINE_FILE, READY_FILE, VARIABLES_FILE, RankFiles, load_variables
from .output import open_outputs
from .rank_monitor import HeartbeatLoop, fork_rank

_SOCKET_LINGER_SECONDS = 30
_CONTROLLER_POLL_SECONDS = 0.005


def main(directory: Path, world_size: int, heartbeat_loop: HeartbeatLoop | None = None) -> None:
    """Runs a rank and its monitor until the cluster stops.

    Args:
        directory: The private directory for the rank's files.
        world_size: The number of ranks that the launcher was asked to start.
        heartbeat_loop: What the monitor runs, for a rank that shares no directory with the kernel.
    """
    exit_with_parent(False)  # the monitor outlives the launcher, to end its rank
    if not heartbeat_loop:
        load_variables(directory, overwrite=False)
    rank = get_launcher_rank() or 0
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    files = RankFiles(directory, rank)
    outputs = open_outputs(files)
    # Fork first, while the process is small and has one thread.
    fork_rank(files, outputs.values(), heartbeat_loop)
    exit_with_parent(True)  # without its monitor, nothing would end the rank or report its exit

    if heartbeat_loop:
        from nbdist.core import set_socket_linger

        # MPICH crashes a rank that sends on a connection that has been reset. Lingering delays the
        # reset until the kernel has notified the other ranks of this rank's death.
        set_socket_linger(_SOCKET_LINGER_SECONDS)
    atexit.unregister(exit_if_failed)  # the monitor reports the exit to the kernel
    import mpi4py

    mpi4py.rc.finalize = False  # MPI_Finalize would wait for ranks that are blocked or dead

    skip_launcher_search()
    with pause_collection():
        from nbdist.collectives.world import get_launch, get_world, leave_world
        from nbdist.comet.user_experiments import record_new_experiment_keys

        from .app import serve

        import_debugger_without_debugpy()
    for module_name in LARGE_TORCH_MODULES:
        wrap_import(module_name, pause_collection)

    if heartbeat_loop:  # after the imports, which overlap with the controller's start
        _load_cluster_secrets(directory)
    from mpi4py import MPI  # noqa: F401  initialises it, even for one rank

    os.environ["WORLD_SIZE"] = str(world_size)  # get_world checks it against MPI's size
    get_world()
    atexit.unregister(leave_world)  # it too would wait for ranks that are blocked or dead
    host = get_world().host
    address, port = get_launch().allgather((host.address, rank == 0 and find_free_port()))[0]
    os.environ.update(build_torchrun_variables(rank, host.ranks_by_host), MASTER_ADDR=address)
    os.environ.update(MASTER_PORT=str(port), TORCHELASTIC_RUN_ID=host.launch_id[1])
    for name in [name for name in os.environ if name.startswith(("PMI_", "PMIX_"))]:
        del os.environ[name]  # or a subprocess that uses MPI would try to join as this rank
    if host.is_single_machine:
        set_network_interface()
    elif interface := get_interface_by_address().get(host.address):
        set_network_interface(interface)
    bind_local_stores_to_loopback()
    record_new_experiment_keys()
    _wait_for_controller(directory)
    serve(files, outputs, os.environ[HOST_ADDRESS_VARIABLE] if heartbeat_loop else directory)


def _load_cluster_secrets(directory: Path) -> None:
    """Applies the environment and the key, which a remote rank's monitor receives encrypted."""
    from nbdist.collectives.transports.mpi.authentication import set_cluster_key

    _wait_for_controller(directory)
    load_variables(directory, overwrite=True)  # the kernel's values replace the login shell's
    (directory / VARIABLES_FILE).unlink()
    set_cluster_key(json.loads((directory / ENGINE_FILE).read_text())["key"].encode())


def _wait_for_controller(directory: Path) -> None:
    while not (directory / READY_FILE).exists():
        time.sleep(_CONTROLLER_POLL_SECONDS)
