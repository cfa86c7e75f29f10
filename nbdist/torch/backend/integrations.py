"""Makes Accelerate and Ignite, which adopt a running process group, see the world."""

import os

from nbdist.collectives import local_rank, local_size
from nbdist.collectives.world import get_world
from nbdist.compat.ignite import discard_ignite_context, patch_auto_model, patch_process_count
from nbdist.system.accelerator import count_devices, get_device_type, is_available
from nbdist.system.import_hook import call_after_import
from nbdist.system.partial_jobs import call_after_partial_job

from .implicit_group import init_implicit_group, is_rank_process
from .process_group import BACKEND_NAME


def configure_integrations() -> None:
    """Adapts Ignite to this backend, once Ignite is imported."""
    patch_auto_model(BACKEND_NAME, local_rank)
    patch_process_count(BACKEND_NAME, local_size)
    call_after_import("ignite.distributed", lambda _: _set_slurm_local_rank())


def prepare_accelerate(requested_backend: str | None) -> bool:
    """Provides a process group, and returns whether Accelerate must use the CPU.

    Accelerate starts a `requested_backend` itself.
    """
    if not is_rank_process():
        return False
    if requested_backend is None:
        init_implicit_group()
    _set_accelerate_variables()
    # On a device that it does not know, it would ignore the group, and train a model per rank.
    return not (is_available() and get_device_type() in ("cuda", "xpu"))


def prepare_ignite() -> None:
    """Provides a process group."""
    init_implicit_group()
    _set_slurm_local_rank()
    call_after_partial_job(discard_ignite_context)


def _set_accelerate_variables() -> None:
    # On several hosts, Accelerate requires the variable even if the group is running.
    os.environ.setdefault("MASTER_ADDR", get_world().host.address)
    if 0 < count_devices() < local_size():
        # Otherwise Accelerate passes DDP the index of a GPU that does not exist.
        os.environ.setdefault("ACCELERATE_BYPASS_DEVICE_MAP", "true")


def _set_slurm_local_rank() -> None:
    """In a Slurm job Ignite reads SLURM_LOCALID, although Slurm did not launch the ranks."""
    if "SLURM_JOB_ID" in os.environ:
        os.environ["SLURM_LOCALID"] = str(local_rank())
