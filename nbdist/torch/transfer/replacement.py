"""Lets pushed models and optimizers replace those that a rank is training.

Optimizers, DDP and FSDP refer to parameters by identity, so rebinding a variable would leave them
training a copy that nothing uses. The rank's objects are therefore updated in place. Where that
is impossible the variable is rebound, and whatever still trains the old objects raises.
"""

import gc
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from nbdist.errors import NbdistError
from nbdist.serialization.references import find_instances, replace_references
lazy from nbdist.compat.torch_sharding import get_unsharded_class

from ..optimizer import DistributedOptimizer
from ..recovery.optimizers import find_optimizers
from ..state import get_named_tensors, is_sharded, list_parameters
from .orphaned_optimizers import find_tensor_ids
lazy from .sharded import copy_into_shards

_MAX_DEPTH = 8  # of containers and attributes, within which a model is found

type Match = tuple[str, Any, Any]
"""An expression such as `models[0]`, its value on the rank, and its pushed value."""


def replace_trained_objects(
    pushed: dict[str, Any], namespace: dict[str, Any], pulled_names: Sequence[str]
) -> None:
    """Updates the objects of `namespace` that `pushed` replaces, and puts them into `pushed`.

    `pulled_names` are those of the pushed values that the kernel had pulled from the ranks.
    """
    visited_ids: set[int] = set()
    matches = [
        (*match, name in pulled_names)
        for name, value in pushed.items()
        if name in namespace
        for match in _match_objects(name, namespace[name], value, visited_ids)
    ]
    if not matches:
        return
    optimizers = find_optimizers()
    wrappers = [ddp for ddp in find_instances(DistributedDataParallel) if hasattr(ddp, "reducer")]
    trainers: list[Optimizer | Module] = [*optimizers, *wrappers]
    trained_ids = {id(p) for trainer in trainers for p in _list_tensors(trainer)}
    retained_ids = {id(value) for name, value in namespace.items() if name not in pushed}
    pairs: list[tuple[object, object]] = []
    for name, old, new, is_pulled in matches:
        if isinstance(old, Optimizer) or trained_ids.isdisjoint(map(id, _list_tensors(old))):
            continue
        is_retained = id(old) in retained_ids
        reason = _find_incompatibility(old, new, wrappers)
        # Unless it was pulled, it is another model: a cell may wrap it, or still use the old one.
        if not (reason or is_pulled) and (is_retained or _is_wrapped(old)):
            reason = "the pushed value was not pulled from the ranks"
        if reason:
            _guard_trainers(name, old, reason, is_retained, trainers)
        else:
            pairs += _update_model(old, new)
    replace_references(pairs, pushed)
    updated_ids = {id(old) for _, old in pairs}
    for optimizer in optimizers:
        replica = vars(optimizer).get("_replica")
        if replica and not updated_ids.isdisjoint(map(id, list_parameters(optimizer))):
            replica.algorithm.reset()
    for _, old, new, _ in matches:
        if isinstance(old, Optimizer) and isinstance(new, Optimizer):
            _update_optimizer(old, new, pushed)


def _match_objects(name: str, old: Any, new: Any, visited_ids: set[int]) -> Iterator[Match]:
    """Finds models, optimizers and parameters in `old`, also in containers and attributes."""
    if isinstance(old, Module | Optimizer | Tensor):
        if not isinstance(old, Tensor) or (old.requires_grad and old.is_leaf):
            yield name, old, new
        return
    if type(old).__name__ != type(new).__name__ or old is new or id(new) in visited_ids:
        return
    visited_ids.add(id(new))
    if isinstance(old, list | tuple):
        template, entries = "{}[{}]", zip(range(len(old)), old, new, strict=False)
    else:
        template = "{}[{!r}]" if isinstance(old, dict) else "{}.{}"
        old, new = (x if isinstance(x, dict) else getattr(x, "__dict__", {}) for x in (old, new))
        keys = [key for key in new if key in old]
        entries = zip(keys, map(old.get, keys), map(new.get, keys), strict=True)
    for key, old_item, new_item in entries:
        if gc.is_tracked(old_item) and name.count(".") + name.count("[") < _MAX_DEPTH:
            yield from _match_objects(template.format(name, key), old_item, new_item, visited_ids)


def _list_tensors(owner: Module | Optimizer | Tensor) -> list[Tensor]:
    if isinstance(owner, Optimizer):
        return list_parameters(owner)
    return list(_get_parameters(owner).values())


def _is_wrapped(model: Module | Tensor) -> bool:
    return isinstance(model, DistributedDataParallel) or any(map(is_sharded, _list_tensors(model)))


def _unwrap_ddp(model: Any) -> Any:
    return model.module if isinstance(model, DistributedDataParallel) else model


def _get_parameters(model: Module | Tensor) -> dict[str, Tensor]:
    if isinstance(model, Tensor):
        return {"data": model}
    for module in model.modules():
        if type(module).__name__.startswith("FSDP"):
            module.reshard()  # type: ignore[operator]  # drops a forward pass's temporary parameters
    return dict(_unwrap_ddp(model).named_parameters())


def _find_incompatibility(old: Any, new: Any, wrappers: list[DistributedDataParallel]) -> str:
    """Returns why `old` cannot be updated to `new`, or "" if it can."""
    if not isinstance(new, Tensor if isinstance(old, Tensor) else Module):
        return f"the pushed value is a {type(new).__name__}"
    old_parameters, new_parameters = _get_parameters(old), _get_parameters(new)
    ddp_ids = {id(parameter) for wrapper in wrappers for parameter in wrapper.parameters()}
    for name in old_parameters | new_parameters:
        with_flag = id(old_parameters.get(name)) in ddp_ids  # DDP's constructor fixes it
        before, after = (
            _describe_parameter(parameters.get(name), with_flag)
            for parameters in (old_parameters, new_parameters)
        )
        if before != after:
            return f"its parameter {name!r} was {before} and is now {after}"
    has_shards = any(map(is_sharded, old_parameters.values()))
    if (
        has_shards
        and isinstance(old, Module)
        and _describe_structure(old) != _describe_structure(new)
    ):
        return "it is sharded, and the pushed model has other modules or buffers"
    return ""


def _describe_parameter(parameter: Tensor | None, with_flag: bool) -> str:
    if parameter is None:
        return "absent"
    flag = f" with requires_grad={parameter.requires_grad}" if with_flag else ""
    return f"{parameter.dtype} of shape {tuple(parameter.shape)}{flag}"


def _describe_structure(model: Any) -> list[object]:
    return [
        *((name, get_unsharded_class(module).__name__) for name, module in model.named_modules()),
        *((name, buffer.shape) for name, buffer in model.named_buffers()),
    ]


@torch.no_grad()
def _update_model(old: Any, new: Any) -> list[tuple[object, object]]:
    """Makes `old` equal to `new`. Returns the parts of `new`, each with its counterpart."""
    if isinstance(old, Tensor):
        if is_sharded(old):
            copy_into_shards(old, new)  # type: ignore[arg-type]
        else:
            old.copy_(new)
        return [(new, old.requires_grad_(new.requires_grad))]
    pairs, model = [], _unwrap_ddp(old)
    old_tensors, old_modules = get_named_tensors(model), dict(model.named_modules())
    for name, tensor in get_named_tensors(new).items():
        if _describe_parameter(old_tensors.get(name), False) == _describe_parameter(tensor, False):
            pairs += _update_model(old_tensors[name], tensor)
    has_shards = any(map(is_sharded, old_tensors.values()))
    for name, module in new.named_modules():
        target = old_modules.get(name)
        if has_shards:  # the hooks and private attributes belong to the sharding
            vars(target).update({k: v for k, v in vars(module).items() if not k.startswith("_")})
        elif target is model or type(target).__name__ == type(module).__name__:
            # One shared dict, since closures and bound methods still refer to `module`.
            object.__setattr__(target, "__class__", type(module))
            object.__setattr__(target, "__dict__", vars(module))
        else:
            continue
        pairs.append((module, old if target is model else target))
    return pairs


def _update_optimizer(old: Optimizer, new: Optimizer, pushed: dict[str, Any]) -> None:
    """Keeps `old`, with its wrapper and schedulers, if `new` optimizes the same parameters."""
    old_parameters, new_parameters = list_parameters(old), list_parameters(new)
    if [p.shape for p in old_parameters] != [p.shape for p in new_parameters]:
        return
    # An optimizer that is pushed without its model arrives with copies of the parameters.
    owned_ids = find_tensor_ids(pushed)
    pairs = list(zip(new_parameters, old_parameters, strict=True))
    if any(copy is not original and id(copy) in owned_ids for copy, original in pairs):
        return
    replace_references([(copy, original) for copy, original in pairs if copy is not original])
    for parameter, state in new.state.items():
        for key, value in state.items():
            if is_sharded(parameter) and getattr(value, "shape", None) == parameter.shape:
                state[key] = torch.empty_like(parameter, dtype=value.dtype)
                copy_into_shards(state[key], value)
    inner = old.optimizer if isinstance(old, DistributedOptimizer) else old
    has_same_groups = [len(group["params"]) for group in old.param_groups] == [
        len(group["params"]) for group in new.param_groups
    ]
    if type(inner) is type(new) and has_same_groups:
        inner.load_state_dict(new.state_dict())
        replace_references([(new, old)], pushed)


def _guard_trainers(
    name: str, old: Any, reason: str, is_retained: bool, trainers: list[Any]
) -> None:
    """Makes those of `trainers` that hold parameters of `old` raise when they are next used."""
    message = (
        f"was created for the {name} that a push has replaced. That could not be updated in place, "
        f"since {reason}. Create it again for the new {name}."
    )
    parameters = _list_tensors(old)
    for trainer in trainers:
        if set(_list_tensors(trainer)).isdisjoint(parameters):
            continue
        if isinstance(trainer, Optimizer):
            hook = partial(_check_optimizer, set(parameters), is_retained, message)
            trainer.register_step_pre_hook(hook)
            if replica := vars(trainer).get("_replica"):
                replica.optimizer_checks.append(hook)
        elif not is_retained:
            trainer.register_forward_pre_hook(partial(_check_wrapper, message))


def _check_optimizer(
    replaced: set[Tensor], is_retained: bool, message: str, optimizer: Optimizer, *_: object
) -> None:
    """A model that another variable retains may continue training, as its gradients show."""
    stale = replaced.intersection(list_parameters(optimizer))
    if stale and not (is_retained and any(parameter.grad is not None for parameter in stale)):
        raise NbdistError(f"this optimizer {message}")


def _check_wrapper(message: str, *_: object) -> None:
    raise NbdistError(f"this DistributedDataParallel {message}")
