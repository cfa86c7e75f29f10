"""Private names with which torch.distributed's state is set aside. This does not import torch.

torch has one default group a process, and resolves all groups by name in a global registry.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

lazy import torch

from nbdist.system.method_hooks import wrap_attribute
from nbdist.system.scoped_state import replace_attributes, suspend_mappings

C10D_MODULE = "torch.distributed.distributed_c10d"
_REGISTRIES = (
    *("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "pg_to_tag", "tags_to_pg"),
    *("pg_coalesce_state", "pg_flight_recorder_hooks"),
)
_FIRST_GROUP_NUMBER = 1_000_000
"""So that a DTensor of the suspended groups never resolves a name to one of the block's."""


@contextmanager
def suspend_process_groups() -> Iterator[bool]:
    """Runs the block with torch.distributed uninitialized, and then destroys the block's groups.

    It yields whether there was a default group.
    """
    c10d: Any = sys.modules[C10D_MODULE]
    state = c10d._world
    default_group, names = state.default_pg, dict(state.pg_names)

    def name_group(original: Callable[..., str], /, *args: Any, **kwargs: Any) -> str:
        state.group_count = max(state.group_count, _FIRST_GROUP_NUMBER)
        return original(*args, **kwargs)

    def restore_groups() -> None:
        c10d._unregister_all_process_groups()
        for group, name in names.items():
            c10d._register_process_group(name, group)
        c10d._update_default_pg(default_group)
        _clear_dtensor_caches()

    with ExitStack() as stack:
        stack.callback(restore_groups)
        stack.enter_context(suspend_mappings(*(getattr(state, name) for name in _REGISTRIES)))
        stack.enter_context(
            replace_attributes(c10d, _group_count=0, _backend=None, _default_pg_init_method=None)
        )
        # The recorder has one rank for the process, and prints a warning when that changes.
        wrap_attribute(c10d, "_maybe_attach_flight_recorder", lambda *_: None, stack)
        stack.callback(setattr, sys, "excepthook", sys.excepthook)  # each initialization wraps it
        stack.callback(lambda: c10d.is_initialized() and c10d.destroy_process_group())
        wrap_attribute(c10d, "_process_group_name", name_group, stack)
        c10d._update_default_pg(None)
        _clear_dtensor_caches()
        yield default_group is not None


def _clear_dtensor_caches() -> None:
    """They hold meshes, which compare equal even if their groups and coordinates differ."""
    if api := sys.modules.get("torch.distributed.tensor._api"):
        propagator = api.DTensor._op_dispatcher.sharding_propagator
        propagator.propagate_op_sharding.cache_clear()
        propagator._propagate_tensor_meta_cached.cache_clear()
        torch._C._clear_DTensor_sharding_propagator_cache()
        redistribution = sys.modules["torch.distributed.tensor._redistribute"]
        redistribution._gen_transform_infos.cache_clear()
        redistribution.clear_redistribute_planner_cache()
