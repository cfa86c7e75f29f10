"""The default process group that nbdist starts by itself, so that other libraries see the world.

Starting it is not a collective, so its store is private to each rank until a call needs a shared
one. It stays only until the user initializes torch.distributed.
"""

import functools
import os
import sys
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from nbdist.collectives import world as world_module
from nbdist.collectives.transports.device.store import create_store
from nbdist.compat import torch_default_group
from nbdist.system.environment import build_torchrun_variables
from nbdist.system.partial_jobs import call_after_partial_job
from nbdist.system.script_rank import is_script_rank

from .process_group import BACKEND_NAME

_has_shared_store = WeakKeyDictionary[Any, bool]()
"""By implicit group. A job with its own world has one besides the notebook's."""


def is_rank_process() -> bool:
    """False in a kernel, and in any other process that may only be the client of a cluster."""
    return world_module.current_world is not None or is_script_rank()


def init_implicit_group() -> None:
    """On a rank, initializes torch.distributed with the backend "nbdist" unless it is running."""
    if dist.is_initialized() or not is_rank_process():
        return
    _install_patches()
    world, excepthook = world_module.get_world(), sys.excepthook
    store = dist.HashStore()  # type: ignore[attr-defined]
    dist.init_process_group(BACKEND_NAME, store=store, rank=world.rank, world_size=world.size)
    sys.excepthook = excepthook  # torch's would reformat the tracebacks
    _has_shared_store[dist.group.WORLD] = False
    call_after_partial_job(destroy_implicit_group)


def connect_implicit_group() -> None:
    """Gives the implicit group a shared store, if it lacks one. That is a collective."""
    if is_default_group_implicit() and not _has_shared_store[dist.group.WORLD]:
        world = world_module.get_world()
        os.environ.update(build_torchrun_variables(world.rank, world.host.ranks_by_host))
        torch_default_group.set_default_store(create_store(world))
        _has_shared_store[dist.group.WORLD] = True


def destroy_implicit_group() -> None:
    """Does nothing if the user has initialized torch.distributed."""
    if is_default_group_implicit():
        dist.destroy_process_group()


def is_default_group_implicit() -> bool:
    return dist.is_initialized() and dist.group.WORLD in _has_shared_store


@functools.cache
def _install_patches() -> None:
    torch_default_group.call_before_init_process_group(destroy_implicit_group)
    torch_default_group.call_before_new_group(_prepare_subgroup)


def _prepare_subgroup(backend: str | None) -> None:
    if backend and backend.lower() != BACKEND_NAME:
        connect_implicit_group()
