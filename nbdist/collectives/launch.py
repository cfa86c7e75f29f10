"""How the processes of one launch communicate before they share memory, and when they exit."""

import os
import re
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from nbdist.errors import NbdistError
from nbdist.system.environment import get_launcher_local_placement, is_srun_task
from nbdist.system.peer_watcher import watch_local_peers
from nbdist.system.script_rank import is_script_rank

from .transports.mpi.authentication import pickle_signed, unpickle_verified
from .transports.mpi.network import Network

# The process count according to MPICH and its derivatives, Open MPI, torchrun and srun.
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_MPI_SEGMENT = re.compile(r"/dev/shm/(?:mpich_shm_|vader_segment\.|sm_segment\.)\S+$", re.MULTILINE)
_SRUN_REMEDY = "`srun --mpi=pmi2` for MPICH, `srun --mpi=pmix` for Open MPI, or "
_PEER_EXIT_TIMEOUT_SECONDS = 3
_EXIT_POLL_INTERVAL_SECONDS = 0.002


class SingleProcessLaunch:
    """A process that no launcher started. It needs no MPI."""

    rank, size, host_leader = 0, 1, 0

    def create_network(self, requires_threads: bool = True) -> Network | None:
        return None

    def allgather(self, value: Any) -> list[Any]:
        return [value]

    def wait_for_peers_at_exit(self, failed: bool, report: Any = None) -> list[Any]:
        return [report]


class MpiLaunch:
    """The processes of MPI's world. `size_variable` names the launcher's count of them."""

    def __init__(self, size_variable: str | None) -> None:
        local_size = get_launcher_local_placement()[1]
        with watch_local_peers(local_size) if is_script_rank() else nullcontext():
            from mpi4py import MPI

        self._mpi = MPI
        self._comm = MPI.COMM_WORLD.Dup()  # so that the user's MPI calls never match ours
        self.rank, self.size = self._comm.rank, self._comm.size
        host_comm = self._comm.Split_type(MPI.COMM_TYPE_SHARED)
        self.host_leader: int = min(_allgather_signed(host_comm, self.rank))
        """The lowest rank on this host."""
        host_comm.Free()
        self._networks: list[Network] = []
        # A user's `MPI.Finalize()` begins by deleting the attributes of `COMM_SELF`.
        key = MPI.Comm.Create_keyval(delete_fn=self._close_networks_before_finalize)
        MPI.COMM_SELF.Set_attr(key, True)
        _unlink_mpi_segments()
        if size_variable and self.size != (launched := int(os.environ[size_variable])):
            library = " ".join(MPI.Get_library_version().splitlines()[0].split())
            is_under_srun = size_variable.startswith("SLURM_") or is_srun_task()
            raise NbdistError(
                f"the launcher started {launched} processes ({size_variable}={launched}), but MPI "
                f"sees {self.size}. Start them with {_SRUN_REMEDY * is_under_srun}the mpiexec of "
                f"mpi4py's library: {library}"
            )

    def create_network(self, requires_threads: bool = True) -> Network | None:
        """A collective. Returns None if it `requires_threads`, and MPI does not support them."""
        if requires_threads and self._mpi.Query_thread() < self._mpi.THREAD_MULTIPLE:
            return None
        self._networks.append(Network(self._comm.Dup()))
        return self._networks[-1]

    def allgather(self, value: Any) -> list[Any]:
        return [value] if self._mpi.Is_finalized() else _allgather_signed(self._comm, value)

    def wait_for_peers_at_exit(self, failed: bool, report: Any = None) -> list[Any]:
        """Waits until all ranks exit, and returns each one's `report`, or [] if MPI is finalized.

        If this rank `failed` and the others take too long, it aborts them.
        """
        if self._mpi.Is_finalized():
            return []
        barrier, deadline = self._comm.Ibarrier(), time.monotonic() + _PEER_EXIT_TIMEOUT_SECONDS
        while not barrier.Test():
            if failed and time.monotonic() > deadline:
                self._mpi.COMM_WORLD.Abort(1)
            time.sleep(_EXIT_POLL_INTERVAL_SECONDS)
        while self._networks:
            self._networks.pop().close()
        return self.allgather(report)

    def _close_networks_before_finalize(self, *_: object) -> None:
        if self._networks:
            self.wait_for_peers_at_exit(failed=False)


type Launch = SingleProcessLaunch | MpiLaunch


def detect_launch() -> Launch:
    variable = next((name for name in _SIZE_VARIABLES if name in os.environ), None)
    is_single_process = variable is None or int(os.environ[variable]) == 1
    if is_single_process and "mpi4py.MPI" not in sys.modules:
        return SingleProcessLaunch()
    if "PMIX_RANK" in os.environ and is_srun_task():
        _require_pmix_support()
    return MpiLaunch(variable)


def _allgather_signed(comm: Any, value: Any) -> list[Any]:
    """Like `comm.allgather`, which would unpickle whatever arrives."""
    data, lengths = pickle_signed(value), np.empty(comm.size, np.int64)
    comm.Allgather(np.array([len(data)], np.int64), lengths)
    gathered = np.empty(lengths.sum(), np.uint8)
    comm.Allgatherv(np.frombuffer(data, np.uint8), (gathered, lengths.tolist()))
    parts = np.split(gathered, lengths.cumsum()[:-1])
    return [unpickle_verified(part.tobytes(), source) for source, part in enumerate(parts)]


def _require_pmix_support() -> None:
    """An MPICH without PMIx aborts in `MPI_Init`, so another process reads how it was built."""
    command = [sys.executable, "-m", "mpi4py", "--mpi-lib-version"]
    description = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    if description.startswith("MPICH") and "pmix" not in description:
        raise NbdistError(
            "srun started this process with PMIx, which mpi4py's MPICH was built without. Start it "
            f"with {_SRUN_REMEDY}the mpiexec of that library"
        )


def _unlink_mpi_segments() -> None:
    """All ranks have mapped them by now, and MPI would leak them if the ranks were killed."""
    if sys.platform == "linux":
        for path in _MPI_SEGMENT.findall(Path("/proc/self/maps").read_text()):
            Path(path).unlink(missing_ok=True)
