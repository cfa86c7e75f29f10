"""The transport for calls in which some tensors are on a GPU.

The host transport checks each call before anything is queued, so a mismatch or a failed peer is
reported as on the CPU. It also carries the call's host arrays.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbdist.system.accelerator import synchronize_stream
from nbdist.system.interrupts import InterruptGuard

from ..base import TransferGuard
from . import plans
from .backend import DeviceBackend, view_as_bytes
from .group_interface import DeviceGroup
from .plans import Plan, chain_plans
from .selection import create_backend


class DeviceTransport:
    """Implements `Transport` for one group. It creates its backend on first use."""

    def __init__(self, group: DeviceGroup) -> None:
        self._group = group
        self._backend: DeviceBackend | None = None
        self._device: torch.device | None = None
        self._backend_id = 0
        """Equal on the ranks that created their backends together, and 0 without one."""

    def allreduce(self, x: object, op: str, inplace: bool, label: str, /) -> Any:
        call = _DeviceCall("allreduce", x, (op, inplace), f"{label} {op}")

        def reduce_flat(backend: DeviceBackend, flat: Tensor, guard: TransferGuard) -> None:
            if self._group.size > 1:
                backend.allreduce(flat, op, guard)

        return self._run_call(
            call, label, partial(plans.plan_fused, call.tensors, inplace, reduce_flat)
        )

    def broadcast(self, x: object, root: int, inplace: bool, label: str, /) -> Any:
        call = _DeviceCall("broadcast", x, (root, inplace), f"{label} {root}")

        def send_flat(backend: DeviceBackend, flat: Tensor, guard: TransferGuard) -> None:
            backend.broadcast(view_as_bytes(flat), self._group.ranks.index(root), guard)

        return self._run_call(
            call, label, partial(plans.plan_fused, call.tensors, inplace, send_flat)
        )

    def allgather(self, x: object, label: str, out: object = None, /) -> Any:
        call = _DeviceCall("allgather", x, (), label, is_ragged=True)
        tensors = list(map(torch.atleast_1d, call.tensors))
        row_counts = self._exchange_row_counts(call, [len(tensor) for tensor in tensors])
        plan = partial(plans.plan_allgather, rank=self._group.rank, out=call.filter_output(out))
        return self._run_call(call, label, lambda: chain_plans(map(plan, tensors, row_counts)))

    def alltoall(
        self, x: object, splits: list[int] | None, label: str, out: object = None, /
    ) -> Any:
        call, group = _DeviceCall("alltoall", x, (splits,), label, is_ragged=True), self._group
        row_counts = self._exchange_row_counts(
            call, [splits or plans.split_rows_evenly(tensor, group.size) for tensor in call.tensors]
        )
        plan = partial(plans.plan_alltoall, rank=group.rank, out=call.filter_output(out))
        return self._run_call(call, label, lambda: chain_plans(map(plan, call.tensors, row_counts)))

    def reduce_scatter(self, x: object, op: str, label: str, out: object = None, /) -> Any:
        call, group = _DeviceCall("reduce_scatter", x, (op,), f"{label} {op}"), self._group

        def create_plan(tensor: Tensor) -> Plan:
            output = call.filter_output(out)
            return plans.plan_reduce_scatter(tensor, op, group.rank, group.size, output)

        return self._run_call(call, label, lambda: chain_plans(map(create_plan, call.tensors)))

    def _exchange_row_counts(self, call: _DeviceCall, row_counts: list[Any]) -> Any:
        """Takes an entry for each tensor, and returns for each tensor the entries of all ranks."""
        gathered = self._group.transport.allgather(np.array([row_counts], np.int64), call.signature)
        return gathered.swapaxes(0, 1).tolist()

    def _run_call(self, call: _DeviceCall, label: str, create_plan: Callable[[], Plan]) -> Any:
        device, results, interrupts = call.tensors[0].device, list[Tensor](), InterruptGuard()

        def transfer_tensors(guard: TransferGuard) -> None:
            if not (self._backend_id and (backend := self._backend)):
                return
            results[:], transfer = create_plan()
            synchronize_stream(device)  # so that a rank whose GPU lags counts as the straggler
            interrupts.acquire_collectively(guard.synchronize)
            try:  # all ranks have committed, so all abort if any does
                with torch.inference_mode():  # a thread-local mode that may write any tensor
                    transfer(backend, guard)
                synchronize_stream(device)
                guard.synchronize()
            except BaseException:
                self._close_backend()
                raise

        if device != self._device:
            self._backend_id = 0  # closing it now would abort it on this rank alone
        host_transport = self._group.transport
        nbytes = sum(tensor.nbytes for tensor in call.tensors)
        try:
            # The ids differ if a rank has closed its backend. All ranks then create a new one.
            while not (
                host_transport.run_guarded_transfer(
                    call.name, nbytes, call.signature, self._backend_id, transfer_tensors
                )
                and self._backend_id
            ):
                self._group.validate_arguments(lambda: self._replace_backend(device))
            send_arrays = getattr(host_transport, call.name)
            arrays = call.arrays and send_arrays(call.arrays, *call.options, label)
        finally:
            interrupts.release()
        return call.merge_results(results, arrays)

    def _close_backend(self) -> None:
        backend, self._backend, self._backend_id = self._backend, None, 0
        if backend:
            backend.close()

    def _replace_backend(self, device: torch.device) -> None:
        self._close_backend()
        self._backend, self._backend_id = create_backend(self._group, device)
        self._device = device


class _DeviceCall:
    """Splits a call's data into GPU tensors and host arrays, and merges their results again."""

    def __init__(
        self, name: str, x: Any, options: tuple[Any, ...], label: str, is_ragged: bool = False
    ) -> None:
        self.name, self.options = name, options
        self._is_single = isinstance(x, Tensor)
        self._items = [x] if self._is_single else x
        self.tensors = [item for item in self._items if isinstance(item, Tensor)]
        self.arrays = [item for item in self._items if not isinstance(item, Tensor)]
        layouts = [(item.dtype, item.ndim, *item.shape[is_ragged:]) for item in self._items]
        self.signature = f"{name} {label} {self._is_single} {layouts}"
        """All that the ranks must agree on."""

    def filter_output(self, out: object) -> object:
        """Only the result for a single tensor can be written into `out`."""
        return out if self._is_single else None

    def merge_results(self, tensors: list[Tensor], arrays: list[Any]) -> Any:
        results = {True: iter(tensors), False: iter(arrays)}
        merged = [next(results[isinstance(item, Tensor)]) for item in self._items]
        return merged[0] if self._is_single else merged
