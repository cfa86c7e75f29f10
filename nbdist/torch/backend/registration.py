"""Registers the backend with torch.distributed, with a rendezvous that needs no address or port."""

import functools
import os
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist

from nbdist.collectives import world as world_module
from nbdist.collectives.group import create_subgroup
from nbdist.collectives.transports.device.store import create_store
from nbdist.compat.torch_distributed import (
    RendezvousResult,
    convert_join_work_to_native,
    override_env_rendezvous,
)
from nbdist.errors import NbdistError
from nbdist.system.environment import (
    build_rank_variables,
    build_torchrun_variables,
    get_launcher_local_placement,
    get_launcher_rank,
    get_launcher_size,
)
from nbdist.system.exit_status import PARENT_RANK_VARIABLE

from .implicit_group import connect_implicit_group
from .integrations import configure_integrations
from .process_group import BACKEND_NAME, DEVICE_TYPES, ProcessGroup
from .work import Work


def init() -> None:
    """Initializes torch.distributed with the backend "nbdist". Call it on all ranks.

    It needs no address or port. Unlike `init_process_group`, it may be called again.

    Raises:
        NbdistError: torch.distributed is already initialized with another backend.

    Example:
        nbdist.torch.init()
        model = DistributedDataParallel(model)
    """
    connect_implicit_group()
    if not dist.is_initialized():
        store, rank, world_size = _run_world_rendezvous()
        dist.init_process_group(BACKEND_NAME, store=store, rank=rank, world_size=world_size)
    elif dist.get_backend() != BACKEND_NAME:
        raise NbdistError(
            f"torch.distributed is running on {dist.get_backend()}. To change the backend, first "
            "call torch.distributed.destroy_process_group()."
        )


def _run_world_rendezvous() -> RendezvousResult:
    """This backend does not use the store, but a Gloo subgroup does."""
    world = world_module.get_world()
    os.environ.update(build_torchrun_variables(world.rank, world.host.ranks_by_host))
    return create_store(world), world.rank, world.size


def _try_env_rendezvous(url: str) -> RendezvousResult | None:
    """Handles an env:// `url` that refers to nbdist's world, and returns None for any other."""
    is_nbdist_rank = world_module.current_world or (
        PARENT_RANK_VARIABLE not in os.environ
        and (get_launcher_rank() is not None or "MASTER_ADDR" not in os.environ)
    )
    if not is_nbdist_rank:
        return None
    requested, world = dict(parse_qsl(urlparse(url).query)), world_module.get_world()
    actual = {"rank": str(world.rank), "world_size": str(world.size)}
    if any(requested.get(name, value) != value for name, value in actual.items()):
        return None
    return _run_world_rendezvous()


def _create_process_group(options: Any, _backend_options: object) -> ProcessGroup:
    """torch's factory for the backend. `global_ranks_in_group` is empty for the default group."""
    world, ranks = world_module.get_world(), list(options.global_ranks_in_group)
    if not ranks and (options.group_rank, options.group_size) != (world.rank, world.size):
        raise NbdistError(
            f"init_process_group got rank={options.group_rank}, world_size={options.group_size}, "
            f"but this process is rank {world.rank} of {world.size}. Omit both arguments."
        )
    if ranks != sorted(ranks):
        raise ValueError(f"the backend nbdist requires ranks in ascending order, got {ranks}")
    _install_patches()
    return ProcessGroup(create_subgroup(world.host, ranks) if ranks else world)


@functools.cache
def _install_patches() -> None:
    """Deferred until the first process group, so that other backends' users are not affected."""
    convert_join_work_to_native(Work)
    configure_integrations()


def _set_default_rank_variables() -> None:
    """Scripts often read LOCAL_RANK before they initialize anything."""
    if (rank := get_launcher_rank()) is not None:
        defaults = build_rank_variables(rank, get_launcher_size(), *get_launcher_local_placement())
        os.environ.update(defaults | dict(os.environ))


dist.Backend.register_backend(
    BACKEND_NAME, _create_process_group, extended_api=True, devices=DEVICE_TYPES
)
override_env_rendezvous(_try_env_rendezvous)
_set_default_rank_variables()
