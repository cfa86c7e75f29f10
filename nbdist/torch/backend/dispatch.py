"""Runs a process group's collective after validation, on the calling thread or on the executor."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.module_tracker import ModuleTracker

from nbdist.collectives.group import Group
from nbdist.collectives.operands import UnsupportedDeviceError, describe_operand
from nbdist.compat.torch import disable_dynamo

from .arguments import find_accelerator_device
from .work import Work

type PreparedCall = tuple[Any, Callable[[], None]]
"""A collective's output tensors, and the transfer that fills them."""

module_tracker = ModuleTracker()
"""Never entered. Its `is_bw` is torch's public test for being inside a backward pass."""


def dispatch_collective(prepare: Callable[..., PreparedCall]) -> Any:
    """Turns a method that returns a `PreparedCall` into one that runs it and returns a `Work`.

    torch passes the options object as the last positional argument or as `opts`; `prepare` always
    receives it as `opts`. If `prepare` raises, the error is reported to the peers. Within a
    backward pass, a call is asynchronous only with `may_overlap`.
    """

    name = prepare.__name__.strip("_").removesuffix("_coalesced")

    @functools.wraps(prepare)
    def run_collective(
        process_group: Any, *arguments: Any, opts: Any = None, may_overlap: bool = False
    ) -> Work:
        if opts is None and arguments and type(arguments[-1]).__name__.endswith("Options"):
            arguments, opts = arguments[:-1], arguments[-1]
        group: Group = process_group.group
        try:
            outputs, transfer = prepare(process_group, *arguments, opts=opts)
        except Exception as error:
            is_mismatch = isinstance(error, UnsupportedDeviceError)
            group.report_local_error(
                error, f"{prepare.__name__} {describe_operand(arguments)}" if is_mismatch else None
            )
            raise
        is_async = getattr(opts, "asyncOp", True) and (may_overlap or not module_tracker.is_bw)
        if is_async and not group.is_executor_thread():
            # An inference tensor is writable only in inference mode, which is thread-local.
            transfer = torch.inference_mode(torch.is_inference_mode_enabled())(transfer)
            device = find_accelerator_device(arguments)
            handle = group.submit_call(transfer, device, name, *arguments)
            if may_overlap:  # DDP's own wait, which is queued later, sees no error or interrupt
                torch.autograd.graph.queue_callback(handle.wait)
            return Work(outputs, handle)
        transfer()
        return Work(outputs)

    return disable_dynamo(run_collective)  # C++ may call it from within a compiled model
