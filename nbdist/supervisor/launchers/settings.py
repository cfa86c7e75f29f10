"""Validates a cluster's launch options, and derives the launcher's command and environment."""

import operator
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from nbdist.comet.switches import SWITCHES
from nbdist.system.cpus import count_usable_cpus, read_cgroup_memory_limits
from nbdist.system.exit_status import PARENT_RANK_VARIABLE
from nbdist.system.gpus import list_visible_gpus
from nbdist.system.mpi_library import build_library_variables

from .hostfile import Hosts, assign_ranks_to_hosts, is_local_host, parse_hosts
from .mpiexec import find_mpiexec
from .slurm_environment import remove_device_variables, remove_job_variables
from .slurm_request import SlurmRequest

MAX_RANKS = 256

_PROCESS_MEMORY_BYTES = 640 * 2**20  # of a kernel or rank that trains a small model with torch
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# Variables that describe this process, and that the ranks must not inherit.
_PROCESS_VARIABLE_PREFIXES = (
    "PMI_",
    "PMIX_RANK",
    "OMPI_COMM_WORLD_",
    "IPP_",
    PARENT_RANK_VARIABLE,
    "PYTEST_CURRENT_TEST",  # it stops ipykernel from capturing C-level output
)
_MPI_DEFAULTS = {
    # Open MPI 4 and 5 refuse root and more ranks than CPUs, and bind each rank to one CPU.
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}


@dataclass(frozen=True)
class Settings:
    """A cluster's launch options, validated and with defaults filled in."""

    size: int
    threads: int | None
    mpiexec: str
    mpi_args: tuple[str, ...]
    hosts: Hosts | None = None
    """The rank count by host. None if all ranks are on this host, or if Slurm chooses."""
    slurm: SlurmRequest | None = None
    options: dict[str, Any] = field(default_factory=dict, compare=False)
    """The arguments of `from_options` other than `n`, for a restart."""

    @classmethod
    def from_options(
        cls,
        n: int | None = None,
        threads: int | None = None,
        mpiexec: str | os.PathLike[str] | None = None,
        mpi_args: str | Sequence[str] = (),
        hosts: str | os.PathLike[str] | Hosts | None = None,
        launcher: str = "mpi",
        **slurm_options: Any,
    ) -> Settings:
        """Takes the arguments of `Cluster`.

        Raises:
            ValueError: An option is invalid, or conflicts with another.
            ClusterError: No mpiexec was found.
        """
        slots_by_host = None if hosts is None else parse_hosts(hosts)
        slurm_request = _build_slurm_request(launcher, slots_by_host, **slurm_options)
        if n is None:
            n = _get_default_size(slots_by_host, slurm_request)
        if not 1 <= (size := operator.index(n)) <= MAX_RANKS:
            raise ValueError(f"n, the number of ranks, must be from 1 to {MAX_RANKS}, got {n}")
        if threads is not None and operator.index(threads) < 1:
            raise ValueError(f"threads must be at least 1, got {threads}")
        rank_counts = assign_ranks_to_hosts(slots_by_host, size) if slots_by_host else {}
        has_remote_host = not all(map(is_local_host, rank_counts))
        return cls(
            size=size,
            threads=threads,
            mpiexec=find_mpiexec(mpiexec, is_local=not (has_remote_host or slurm_request)),
            mpi_args=_split_arguments(mpi_args),
            hosts=rank_counts if has_remote_host else None,
            slurm=slurm_request,
            options={
                "threads": threads,
                "mpiexec": mpiexec,
                "mpi_args": mpi_args,
                "hosts": slots_by_host,
                "launcher": launcher,
                **slurm_options,
            },
        )

    @property
    def is_local(self) -> bool:
        """Whether all ranks are on the kernel's host."""
        return not (self.hosts or self.slurm)

    def build_command(self, *program: str, hosts: Hosts | None = None) -> list[str]:
        """Returns the command that runs `program` in each slot of `hosts`, or else `size` times."""
        host_list = ",".join(f"{name}:{count}" for name, count in (hosts or {}).items())
        host_option = ["-host", host_list] if hosts else []  # MPICH and Open MPI both accept it
        size = sum(count or 1 for count in hosts.values()) if hosts else self.size
        return [self.mpiexec, *self.mpi_args, *host_option, "-n", str(size), *program]

    def build_environment(self) -> dict[str, str]:
        """Returns the environment variables with which the ranks start."""
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(_PROCESS_VARIABLE_PREFIXES)
        }
        if self.slurm:
            inherited = remove_device_variables(inherited)
        if not self.is_local:
            return _MPI_DEFAULTS | remove_job_variables(inherited) | self.get_required_variables()
        local_defaults = {
            # MKL and OpenBLAS follow OpenMP's variable, unless the user has set theirs.
            "OMP_NUM_THREADS": str(max(1, count_usable_cpus() // self.size)),
            "UCX_TLS": "self,sm",  # so that MPI opens no network port
        }
        return _MPI_DEFAULTS | local_defaults | inherited | self.get_required_variables()

    def get_required_variables(self) -> dict[str, str]:
        """Returns the variables that the ranks must have, whichever ones the launcher forwards."""
        variables = {name: os.environ.get(name, value) for name, value in SWITCHES.items()}
        variables |= build_library_variables(self.mpiexec)
        if self.threads:
            variables |= dict.fromkeys(_THREAD_VARIABLES, str(self.threads))
        return variables


def _split_arguments(arguments: str | Sequence[str]) -> tuple[str, ...]:
    return tuple(shlex.split(arguments) if isinstance(arguments, str) else arguments)


def _build_slurm_request(
    launcher: str,
    hosts: Hosts | None,
    partition: str | None = None,
    nodes: int | None = None,
    time: str | int | None = None,
    slurm_args: str | Sequence[str] = (),
) -> SlurmRequest | None:
    """Validates `launcher` against the other options, and returns None unless it is "slurm"."""
    if nodes is not None and operator.index(nodes) < 1:
        raise ValueError(f"nodes must be at least 1, got {nodes}")
    time_limit = None if time is None else str(time)
    request = SlurmRequest(partition, nodes, time_limit, _split_arguments(slurm_args))
    if (name := launcher.strip().lower()) not in ("mpi", "slurm"):
        raise ValueError(f"launcher must be mpi or slurm, got {launcher!r}")
    if name == "mpi" and request != SlurmRequest():
        raise ValueError("partition, nodes, time and slurm_args are for the launcher slurm only")
    if name == "slurm" and hosts:
        raise ValueError(
            "Slurm chooses the hosts, so omit hosts. To select nodes, pass --nodelist in slurm_args"
        )
    return request if name == "slurm" else None


def _get_default_size(hosts: Hosts | None, slurm_request: SlurmRequest | None) -> int:
    if hosts:
        return sum(slots or 1 for slots in hosts.values())
    if slurm_request:
        return slurm_request.count_tasks()
    size = len(list_visible_gpus()) or min(max(count_usable_cpus(), 2), 8)
    for limit_bytes in read_cgroup_memory_limits():
        size = min(size, max(limit_bytes // _PROCESS_MEMORY_BYTES - 1, 2))  # 1 is the kernel
    return size
