"""Horovod's feature queries, from which scripts choose their settings.

They work before `init`, and ignore `verbose`.
"""

import torch

__all__ = [
    *["mpi_built", "mpi_enabled", "mpi_threads_supported", "gloo_built", "gloo_enabled"],
    *["nccl_built", "ccl_built", "ddl_built", "cuda_built", "rocm_built"],
]


def mpi_built(verbose: bool = False) -> bool:
    """Returns True: the ranks form an MPI world."""
    return True


def mpi_enabled(verbose: bool = False) -> bool:
    """Returns True: the ranks form an MPI world."""
    return True


def mpi_threads_supported(verbose: bool = False) -> bool:
    """Returns False: do not rely on multithreaded MPI."""
    return False


def gloo_built(verbose: bool = False) -> bool:
    """Returns False: these calls never use Gloo."""
    return False


def gloo_enabled(verbose: bool = False) -> bool:
    """Returns False: these calls never use Gloo."""
    return False


def nccl_built(verbose: bool = False) -> bool:
    """Returns False, or scripts would scale Adasum's learning rate by the ranks per host."""
    return False


def ccl_built(verbose: bool = False) -> bool:
    """Returns False: oneCCL is not supported."""
    return False


def ddl_built(verbose: bool = False) -> bool:
    """Returns False: IBM's DDL is not supported."""
    return False


def cuda_built(verbose: bool = False) -> bool:
    """Returns whether torch was built with CUDA."""
    return torch.version.cuda is not None


def rocm_built(verbose: bool = False) -> bool:
    """Returns False: ROCm is not supported."""
    return False
