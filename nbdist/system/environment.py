"""Reads the environment variables that MPI launchers set, and builds those that torch reads."""

import os
import re
import socket
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

# Set by MPICH and its derivatives, Open MPI, and other PMIx launchers, respectively.
_RANK_VARIABLES = ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK")
_LOCAL_PLACEMENT_VARIABLES = [
    ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
]
HOST_ADDRESS_VARIABLE = "NBDIST_HOST_ADDRESS"
"""Holds the address at which other hosts reach this one, if that is not its host name."""


def get_host_address() -> str:
    """Returns the address at which other hosts reach this one."""
    return os.environ.get(HOST_ADDRESS_VARIABLE, "").strip() or socket.gethostname()


def get_launcher_rank() -> int | None:
    """Returns None if no MPI launcher started this process."""
    return next((int(os.environ[name]) for name in _RANK_VARIABLES if name in os.environ), None)


def get_launcher_size() -> int:
    """PMIx has no variable for the size, so Slurm's stands in under `srun --mpi=pmix`."""
    slurm_size = os.environ.get("SLURM_STEP_NUM_TASKS") if "PMIX_RANK" in os.environ else None
    size = os.environ.get("PMI_SIZE") or os.environ.get("OMPI_COMM_WORLD_SIZE") or slurm_size
    return int(size or 1)


def is_srun_task() -> bool:
    """Whether srun is the MPI launcher. Another launcher's ranks may inherit a task's variables."""
    placement = str(get_launcher_rank()), str(get_launcher_size())
    slurm_placement = os.environ.get("SLURM_PROCID"), os.environ.get("SLURM_STEP_NUM_TASKS")
    has_other_launcher = any(name in os.environ for name, _ in _LOCAL_PLACEMENT_VARIABLES)
    return placement == slurm_placement and not has_other_launcher


def parse_task_counts(text: str) -> list[int]:
    """Returns each node's task count. Slurm abbreviates 2,2,2,1 as `2(x3),1`."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(task_count) for task_count, repeats in runs for _ in range(int(repeats or 1))]


def get_launcher_local_placement() -> tuple[int, int]:
    """Returns `(local_rank, local_size)`. Assumes one host if the launcher states neither."""
    for rank_variable, size_variable in _LOCAL_PLACEMENT_VARIABLES:
        if rank_variable in os.environ:
            return int(os.environ[rank_variable]), int(os.environ[size_variable])
    if is_srun_task():
        task_counts = parse_task_counts(os.environ["SLURM_STEP_TASKS_PER_NODE"])
        return int(os.environ["SLURM_LOCALID"]), task_counts[int(os.environ["SLURM_NODEID"])]
    return get_launcher_rank() or 0, get_launcher_size()


def build_torchrun_variables(rank: int, ranks_by_host: Sequence[Sequence[int]]) -> dict[str, str]:
    """Returns the variables by which torchrun would tell `rank` its placement."""
    [host_index] = [index for index, ranks in enumerate(ranks_by_host) if rank in ranks]
    local_ranks, world_size = ranks_by_host[host_index], sum(map(len, ranks_by_host))
    return {
        **build_rank_variables(rank, world_size, local_ranks.index(rank), len(local_ranks)),
        "GROUP_RANK": str(host_index),
        "GROUP_WORLD_SIZE": str(len(ranks_by_host)),
    }


def build_rank_variables(
    rank: int, world_size: int, local_rank: int, local_size: int
) -> dict[str, str]:
    """Returns those of torchrun's variables that are known before MPI is initialised."""
    variables = {
        **dict.fromkeys(["RANK", "ROLE_RANK"], rank),
        **dict.fromkeys(["WORLD_SIZE", "ROLE_WORLD_SIZE"], world_size),
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": local_size,
        "ROLE_NAME": "default",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
    }
    return {name: str(value) for name, value in variables.items()}


@contextmanager
def override_variables(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables for the block, and then restores or removes them."""
    previous = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - previous.keys():
            os.environ.pop(name, None)
        os.environ.update(previous)


def set_network_interface(
    name: str = "lo" if sys.platform == "linux" else "lo0",
    variables: Sequence[str] = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"),
) -> None:
    """Sets those `variables` that the user has not. Gloo otherwise uses the host name's address."""
    for variable in variables:
        os.environ[variable] = os.environ.get(variable) or name
