"""Private names of FSDP2 and DeviceMesh. torch can neither undo `fully_shard` nor list its options.

Importing this module takes about a second, so do that only once the user has imported DTensor.
"""

import copy
from typing import Any

from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.nn import Module

_FSDP_ATTRIBUTES = (STATE_KEY, REGISTRY_KEY, "_is_fsdp_managed_module", "_fsdp_use_orig_params")
_GROUP_SETTINGS = (
    "gradient_divide_factor",
    "force_sum_reduction_for_comms",
    "reduce_scatter_unused_params",
    "reduce_grads",
    "all_reduce_grads",
    "reshard_after_backward",
)


def get_root_mesh(mesh: DeviceMesh) -> DeviceMesh:
    """Returns the mesh of which `mesh` is a slice, or else `mesh`."""
    return mesh._get_root_mesh()


def get_unsharded_class(module: Module) -> type[Module]:
    """Returns the class that `module` had before `fully_shard`."""
    cls: Any = type(module)
    return cls.__mro__[cls._orig_cls_mro_index] if isinstance(module, FSDPModule) else cls  # type: ignore[no-any-return]


def remove_sharding_state(state: dict[str, Any], hook_package: str) -> dict[str, Any]:
    """Returns a module's `state` without FSDP's attributes, and the hooks from `hook_package`."""
    state = {name: value for name, value in state.items() if name not in _FSDP_ATTRIBUTES}
    hook_tables = [name for name in state if name.startswith("_") and "_hooks" in name]
    hook_ids = {
        hook_id
        for name in hook_tables
        if isinstance(state[name], dict)
        for hook_id, hook in state[name].items()
        if str(getattr(getattr(hook, "hook", hook), "__module__", "")).startswith(hook_package)
    }
    for name in hook_tables:
        if isinstance(state[name], dict):
            state[name] = copy.copy(state[name])
            for hook_id in hook_ids:
                state[name].pop(hook_id, None)
    return state


def describe_fsdp_call(module: Any) -> dict[str, Any]:
    """Returns what `fully_shard` was given for `module`, and what was set on it afterwards.

    Raises:
        TypeError: Its parameters are on several meshes, so one call cannot shard them again.
    """
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups
    parameters = [parameter for group in groups for parameter in group.fsdp_params]
    if len(groups) > 1 or any(parameter.is_dtensor for parameter in parameters):
        raise TypeError(
            "a restart cannot shard it again, since it combines FSDP with another device mesh. "
            "Pull it, and push it after the restart."
        )
    options, settings = {"mp_policy": state._mp_policy}, {}
    for group in groups:
        reshards = group.post_forward_mesh_info
        options |= {"mesh": group.mesh_info.mesh, "offload_policy": group.offload_policy}
        options["mp_policy"] = parameters[0].mp_policy
        if not state._auto_reshard_after_forward:
            options["reshard_after_forward"] = reshards is not None and (
                reshards is group.mesh_info or reshards.shard_mesh_size
            )
        settings = {name: getattr(group, name) for name in _GROUP_SETTINGS}
    return {
        "modules": list(state._modules),
        "placements": [(entry.sharded_param, entry.fsdp_placement) for entry in parameters],
        "options": options,
        "settings": settings,
    }


def apply_fsdp_settings(module: Any, settings: dict[str, Any]) -> None:
    """Assigns the "settings" of `describe_fsdp_call`, whose public setters have no getters."""
    for group in module._get_fsdp_state()._fsdp_param_groups:
        vars(group).update(settings)
