"""Hooks into `DistributedSampler` and DDP, which have none. This module does not import torch."""

import weakref
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

lazy import torch

from nbdist.system.import_hook import call_after_import
from nbdist.system.method_hooks import call_before_method, wrap_method

_SAMPLER = "torch.utils.data.distributed:DistributedSampler"
_DDP_MODULE = "torch.nn.parallel.distributed"


def call_before_sampler_init(callback: Callable[[object, bool], object]) -> None:
    """Calls `callback(dataset, needs_process_group)` before the sampler is constructed."""

    def report_arguments(
        _sampler: object,
        dataset: object,
        num_replicas: int | None = None,
        rank: int | None = None,
        *_: object,
        **__: object,
    ) -> None:
        callback(dataset, num_replicas is None or rank is None)

    call_before_method(f"{_SAMPLER}.__init__", report_arguments)


def wrap_sampler_passes(wrap_indices: Callable[[Any, Any], Any]) -> None:
    """Makes each pass yield from `wrap_indices(sampler, indices)`."""
    wrap_method(
        f"{_SAMPLER}.__iter__", lambda original, sampler: wrap_indices(sampler, original(sampler))
    )


def call_after_ddp_averaging(callback: Callable[[Any], object]) -> None:
    """Calls `callback(model)` on all ranks at the end of each `backward()` that DDP has averaged.

    That includes the ranks in DDP's `join`. A communication hook would replace the user's.
    """
    call_after_import(_DDP_MODULE, lambda _: _patch_ddp(callback))


def _patch_ddp(callback: Callable[[Any], object]) -> None:
    from torch._compile import _disable_dynamo

    expects_averaging: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()

    @_disable_dynamo
    def record_forward(model: Any, _output: object) -> None:
        if torch.is_grad_enabled():
            if model not in expects_averaging:
                register_hooks(model)
            expects_averaging[model] = model.require_backward_grad_sync

    def register_hooks(model: Any) -> None:
        """On the nodes that trigger DDP's own hooks. One suffices if all parameters are used."""
        trainable = [p for p in model._module_parameters if p.requires_grad]
        has_unused = model.find_unused_parameters or model.static_graph
        reference = weakref.ref(model)
        for parameter in trainable if has_unused else trainable[:1]:
            node = torch.autograd.graph.get_gradient_edge(parameter).node
            node.register_prehook(lambda _: schedule_callback(reference()))

    def schedule_callback(model: Any) -> None:
        if model is not None and expects_averaging[model]:
            expects_averaging[model] = False
            enqueue: Any = torch.autograd.Variable._execution_engine.queue_callback
            enqueue(lambda: enqueue(lambda: callback(model)))  # so that it follows DDP's own

    def shadow_iteration(original: Any, hook: Any) -> None:
        original(hook)
        if hook.ddp.require_forward_param_sync:  # the other ranks have averaged
            callback(hook.ddp)

    call_before_method(f"{_DDP_MODULE}:DistributedDataParallel._post_forward", record_forward)
    wrap_method(f"{_DDP_MODULE}:_DDPJoinHook.main_hook", shadow_iteration)
