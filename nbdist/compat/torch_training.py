"""Patches and private names of DDP, FSDP2 and GradScaler, none of which has hooks for recovery.

A patch applies to the whole process and is never removed, so install each one only once. Importing
this module does not import torch.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from nbdist.system.method_hooks import call_before_method, wrap_method

_DDP = "torch.nn.parallel.distributed:DistributedDataParallel"
_FSDP_STATE = "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState"
_SCALER = "torch.amp.grad_scaler:GradScaler"

TRACKED_CLASSES = (
    "torch.optim.optimizer:Optimizer",
    "torch.optim.lr_scheduler:LRScheduler",
    "torch.utils.data.distributed:DistributedSampler",
    _DDP,
)
"""Those that get a `__new__`, since nothing else leads to their instances."""


def surround_ddp_broadcast(
    create_context: Callable[[Any, Any], AbstractContextManager[object]],
) -> None:
    """Runs a DDP constructor that broadcasts within `create_context(module, process_group)`."""

    def construct_model(original: Any, *args: Any, **kwargs: Any) -> None:
        arguments = inspect.signature(original).bind(*args, **kwargs).arguments
        module, process_group = arguments["module"], arguments.get("process_group")
        is_plain = arguments.get("device_mesh") is None and arguments.get("init_sync", True)
        with create_context(module, process_group) if is_plain else nullcontext():
            original(*args, **kwargs)

    wrap_method(f"{_DDP}.__init__", construct_model)


def call_after_ddp_init(callback: Callable[[Any], None]) -> None:
    """Calls `callback(model)` whenever a DDP model has been constructed or unpickled."""

    def initialize_and_notify(original: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        original(model, *args, **kwargs)
        callback(model)

    wrap_method(f"{_DDP}._ddp_init_helper", initialize_and_notify)


def call_before_ddp_forward(callback: Callable[[Any], None]) -> None:
    """Calls `callback(model)` before each DDP forward pass.

    A public forward pre-hook would miss direct calls of `forward`, and be pickled with the model.
    """
    call_before_method(f"{_DDP}._pre_forward", lambda model, /, *_, **__: callback(model))


def reset_ddp_reducer(model: Any) -> None:
    """Discards the state of an unfinished backward pass, for which DDP has no public method."""
    model._update_process_group(model.process_group)


def list_ddp_hooks(model: Any) -> list[Any]:
    """Returns the functions that were passed to `register_comm_hook`."""
    return [hook for hook, _ in getattr(model, "_comm_hooks", ())]


def restore_ddp(model: Any, state: dict[str, Any]) -> None:
    """Unpickles `model`. torch would keep the sender's GPU, and drop the communication hook."""
    state["device"] = device = next(state["_modules"]["module"].parameters()).device
    if state["device_ids"]:
        state["device_ids"], state["output_device"] = [device.index], device.index
    hooks, state["_comm_hooks"] = state.get("_comm_hooks", []), []
    model.__setstate__(state)
    for hook, hook_state in hooks:
        model.register_comm_hook(hook_state, hook)


def call_on_fully_shard(callback: Callable[[Any], None]) -> None:
    """Calls `callback(module)` for each module that `fully_shard` is about to shard."""

    def initialize_and_notify(
        original: Any, state: Any, modules: Any, *args: Any, **kwargs: Any
    ) -> None:
        original(state, modules, *args, **kwargs)
        for module in modules:
            callback(module)

    wrap_method(f"{_FSDP_STATE}.init", initialize_and_notify)


def list_sharded_parameters(model: Any) -> list[Any]:
    """Unlike `parameters()`, it also returns the DTensors of modules that are unsharded."""
    return [entry.sharded_param for entry in _list_fsdp_entries(model)]


def list_ignored_parameters(model: Any) -> list[Any]:
    """Returns the parameters that FSDP does not manage, also while modules are unsharded."""
    managed_ids = {
        id(getattr(entry, name, None))
        for entry in _list_fsdp_entries(model)
        for name in ("sharded_param", "_unsharded_param")
    }
    return [parameter for parameter in model.parameters() if id(parameter) not in managed_ids]


def call_after_fsdp_reduction(callback: Callable[[Any], None]) -> None:
    """Calls `callback(module)` for a root at the end of each `backward()` that FSDP has reduced."""

    def finish_backward(original: Any, state: Any) -> None:
        original(state)
        states = state._state_ctx.all_states
        if any(group.reduce_grads for each in states for group in each._fsdp_param_groups):
            callback(state._modules[0])

    wrap_method(f"{_FSDP_STATE}._root_post_backward_final_callback", finish_backward)


def describe_fsdp_iteration(model: Any) -> list[bool] | None:
    """Returns whether each parameter group is unsharded, or None within a forward or backward."""
    states = _list_fsdp_states(model)
    groups = [group for state in states for group in state._fsdp_param_groups]
    contexts = [state._state_ctx for state in states]
    if any(part._training_state.name != "IDLE" for part in (*states, *groups)) or any(
        context.iter_forward_root or context.post_backward_final_callback_queued
        for context in contexts
    ):
        return None
    return [group.is_unsharded for group in groups]


def reset_fsdp_iteration(model: Any) -> None:
    """Calls `reset_iter_state` on the roots, which are the modules that have been called first."""
    for state in _list_fsdp_states(model):
        if state._is_root:
            state._reset_iter_state()


def call_before_unscaling(callback: Callable[[Any, Any], None]) -> None:
    """Calls `callback(scaler, optimizer)` before each `GradScaler.unscale_` and `step`."""

    def notify_and_call(
        original: Any, scaler: Any, /, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if scaler.is_enabled():
            callback(scaler, optimizer)
        return original(scaler, optimizer, *args, **kwargs)

    for name in "unscale_", "step":
        wrap_method(f"{_SCALER}.{name}", notify_and_call)


def _list_fsdp_entries(model: Any) -> list[Any]:
    return [
        entry
        for state in _list_fsdp_states(model)
        for group in state._fsdp_param_groups
        for entry in group.fsdp_params
    ]


def _list_fsdp_states(model: Any) -> list[Any]:
    modules = (module for module in model.modules() if hasattr(type(module), "_get_fsdp_state"))
    return list(dict.fromkeys(module._get_fsdp_state() for module in modules))
