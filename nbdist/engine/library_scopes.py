"""Gives torch and the libraries on it the world of a job that has its own.

Each scope is registered when its library is imported, so other jobs pay nothing for it.
"""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import ModuleType

from nbdist.collectives.replicas import suspend_replicas
from nbdist.collectives.world import get_world
from nbdist.collectives.world_scopes import register_world_scope
from nbdist.compat.cached_ranks import CACHE_SCOPES, CacheScope, Placement
from nbdist.compat.lightning_versions import LOGGER_CLASS_NAMES, reserve_versions
from nbdist.compat.torch_world import C10D_MODULE, suspend_process_groups
from nbdist.serialization.references import freeze_heap
from nbdist.system.import_hook import call_after_import
lazy from nbdist.torch.backend.implicit_group import init_implicit_group

from .gpu_scope import keep_own_gpu


def register_library_scopes() -> None:
    register_world_scope(suspend_replicas)
    call_after_import("torch", lambda _: register_world_scope(freeze_heap))
    call_after_import("torch", lambda _: register_world_scope(keep_own_gpu))
    call_after_import(C10D_MODULE, lambda _: register_world_scope(_replace_default_group))
    for module_name, scope in CACHE_SCOPES.items():
        call_after_import(module_name, functools.partial(_register_cache_scope, scope))
    for module_name in LOGGER_CLASS_NAMES:
        call_after_import(module_name, lambda m: register_world_scope(lambda: reserve_versions(m)))


@contextmanager
def _replace_default_group() -> Iterator[None]:
    """Code that relies on an earlier cell's `init_process_group` finds a default group too."""
    with suspend_process_groups() as had_default_group:
        if had_default_group:
            init_implicit_group()
        yield


def _register_cache_scope(scope: CacheScope, module: ModuleType) -> None:
    def create_scope() -> AbstractContextManager[object]:
        world = get_world()
        cluster = Placement(world.host.launch_ranks[world.rank], world.host.launch_local_rank)
        return scope(module, Placement(world.rank, world.local_rank), cluster)

    register_world_scope(create_scope)
