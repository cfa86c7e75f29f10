"""Moves DTensors and FSDP2 models whole, and shards them again after a restart."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Placement, Replicate, distribute_tensor
from torch.nn import Module, Parameter

from nbdist.collectives import size
from nbdist.compat import torch_sharding
from nbdist.serialization.references import replace_references

from .replicated import ProcessGroupInitializer


class ShardedObjects:
    """The sharded objects of one transfer, which are visited, gathered, and then reduced."""

    def __init__(self, is_restart: bool) -> None:
        self.tensors: dict[int, DTensor] = {}
        self._is_restart = is_restart
        self._fsdp_modules: dict[int, Module] = {}
        self._fsdp_parameter_ids: set[int] = set()
        self._full_tensors: dict[int, Tensor] = {}

    def visit_object(self, value: Any) -> None:
        if isinstance(value, DTensor):
            self.tensors[id(value)] = value
        elif isinstance(value, Module) and isinstance(value, FSDPModule):
            value.reshard()  # after a forward pass, it may hold temporary parameters
            self._fsdp_modules[id(value)] = value

    @torch.no_grad()
    def gather_tensors(self) -> None:
        """A collective. The results stay on the CPU, since together they may not fit a GPU."""
        self._full_tensors = {
            key: tensor.full_tensor().detach().cpu() for key, tensor in self.tensors.items()
        }

    def create_finalizer(self) -> object:
        """Returns an object whose unpickling calls `fully_shard`, on inner modules first."""
        calls = {}
        for module in sorted(self._fsdp_modules.values(), key=lambda m: len(list(m.modules()))):
            call = torch_sharding.describe_fsdp_call(module)
            calls[id(call["modules"][0])] = call  # one call may have sharded several modules
            self._fsdp_parameter_ids.update(id(parameter) for parameter, _ in call["placements"])
        return _FsdpCalls(list(calls.values()))

    def reduce_object(self, value: Any) -> Any:
        if isinstance(value, DTensor):
            return self._reduce_tensor(value)
        if isinstance(value, Module):
            return self._reduce_module(value)
        if isinstance(value, DeviceMesh) and self._is_restart:
            if (root := torch_sharding.get_root_mesh(value)) is not value:
                return DeviceMesh.__getitem__, (root, value.mesh_dim_names)
            layout = value.device_type, value.mesh.tolist(), value.mesh_dim_names
            return _restore_mesh, (ProcessGroupInitializer(), *layout, size())
        return NotImplemented

    def _reduce_tensor(self, tensor: DTensor) -> Any:
        layout = None
        if self._is_restart and id(tensor) not in self._fsdp_parameter_ids:
            placements = [Replicate() if p.is_partial() else p for p in tensor.placements]
            layout = tensor.device_mesh, placements
        is_parameter = isinstance(tensor, Parameter)
        full_tensor = self._full_tensors[id(tensor)]
        return _restore_tensor, (full_tensor, layout, is_parameter, tensor.requires_grad)

    def _reduce_module(self, module: Module) -> Any:
        """Omits FSDP, and outside a restart the hooks of tensor parallelism too."""
        package = "torch.distributed.fsdp" if self._is_restart else "torch.distributed"
        state = torch_sharding.remove_sharding_state(vars(module), package)
        if len(state) == len(vars(module)) and not any(
            isinstance(item, dict) and len(item) != len(vars(module)[name])
            for name, item in state.items()
        ):
            return NotImplemented
        state.pop("_compiled_call_impl", None)  # as `Module.__getstate__` does
        return object.__new__, (torch_sharding.get_unsharded_class(module),), state


def copy_into_shards(target: DTensor, full_tensor: Tensor) -> None:
    """Overwrites this rank's shard of `target` with its part of `full_tensor`."""
    target.copy_(_select_shard(full_tensor.detach(), target.device_mesh, target.placements))


def _select_shard(full_tensor: Tensor, mesh: DeviceMesh, placements: Any) -> DTensor:
    return distribute_tensor(full_tensor, mesh, placements, src_data_rank=None)


def _restore_tensor(
    tensor: Tensor,
    layout: tuple[DeviceMesh, list[Placement]] | None,
    is_parameter: bool,
    requires_grad: bool,
) -> Tensor:
    if layout:
        tensor = _select_shard(tensor, *layout)
    return (
        Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)
    )


def _restore_mesh(
    _initializer: None, device_type: str, ranks: list[Any], names: Any, old_size: int
) -> DeviceMesh:
    if size() != old_size:
        if ranks != list(range(old_size)):
            raise ValueError(
                f"a kept variable is sharded over the device mesh {ranks}, which has no equivalent "
                f"on {size()} ranks. Restart with {old_size} ranks, or pull the variable instead."
            )
        ranks = list(range(size()))
    return DeviceMesh(device_type, ranks, mesh_dim_names=names)


class _FsdpCalls:
    def __init__(self, calls: list[dict[str, Any]]) -> None:
        self._calls = calls

    def __reduce__(self) -> tuple[Any, ...]:
        return _repeat_fsdp_calls, (self._calls,)


def _repeat_fsdp_calls(calls: list[dict[str, Any]]) -> None:
    """`fully_shard` creates new parameters, to which optimizers and variables are redirected."""
    pairs = [pair for call in calls for pair in _shard_modules(**call)]
    replace_references(pairs, vars(sys.modules["__main__"]))


def _shard_modules(
    modules: list[Module],
    placements: list[tuple[Parameter, Any]],
    options: dict[str, Any],
    settings: dict[str, Any],
) -> list[tuple[Parameter, Parameter]]:
    """Returns the parameters that it has sharded, each with its replacement."""
    container, placement_of = torch.nn.ModuleList(modules), dict(placements)
    parameters = dict(container.named_parameters())
    fully_shard(
        modules if len(modules) > 1 else modules[0],
        shard_placement_fn=placement_of.get,
        ignored_params=set(parameters.values()) - placement_of.keys(),
        **options,
    )
    torch_sharding.apply_fsdp_settings(modules[0], settings)
    return [(p, container.get_parameter(n)) for n, p in parameters.items() if p in placement_of]
