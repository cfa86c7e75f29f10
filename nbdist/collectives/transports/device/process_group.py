"""A device backend on a torch process group: the device's own, such as NCCL.

A call blocks until its data has arrived. Were it only queued, a peer's death would leave the GPU
waiting indefinitely, or after an abort let the next update run on partly summed gradients.
"""

import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nbdist.compat.torch_groups import create_private_group, disable_watchdog
from nbdist.system.accelerator import bind_to_current_stream
from nbdist.system.blocking_calls import start_call, wait_for_call

from ..base import TransferGuard
from .backend import reduce_tensors, view_as_bytes
from .group_interface import DeviceGroup
from .store import create_store

_NATIVE_SUM_DTYPES = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.int32, torch.int64),
)
_SPIN_SECONDS, _POLL_INTERVAL_SECONDS = 0.002, 0.0001
_DEATH_NOTICE_TIMEOUT_SECONDS = 1  # after a broken connection, for the peer's death to be known
_ABORT_TIMEOUT_SECONDS = 5
_GATHERED_CHUNK_BYTES = 8 << 20


class ProcessGroupBackend:
    """Uses the default backend of `device`. Creating one is a collective of `group`."""

    def __init__(self, group: DeviceGroup, device: torch.device) -> None:
        self._rank, self._size = group.rank, group.size
        arguments = create_store(group), group.rank, group.size, device

        def connect_group(guard: TransferGuard) -> None:
            def run_interruptibly(function: Callable[[], Any]) -> Any:
                call = start_call(bind_to_current_stream(device, function))
                return wait_for_call(call, guard.check_peers)

            with disable_watchdog():
                process_group = run_interruptibly(lambda: create_private_group(*arguments))
            self._process_group: Any = process_group
            # An abort may wait for the peers' aborts, and ranks collect garbage at different times.
            self._abort = weakref.finalize(self, start_call, process_group.abort)
            self._abort.atexit = False
            try:  # a library may connect only in its first call
                first_call = partial(process_group.allreduce, [torch.zeros(1, device=device)])
                _run_work(lambda: run_interruptibly(first_call), guard)
                guard.synchronize()
            except BaseException:
                self.close()
                raise

        group.transport.run_guarded_transfer("allreduce", 0, "connection", 0, connect_group)

    def allreduce(self, flat: Tensor, op: str, guard: TransferGuard) -> None:
        if op in ("sum", "mean") and flat.dtype in _NATIVE_SUM_DTYPES:
            if op == "mean":  # divides first, since a sum in 16 bits may overflow
                flat /= self._size
            _run_work(lambda: self._process_group.allreduce([flat]), guard)
            return
        # NCCL lacks some dtypes, and does not specify how its min and max treat NaN.
        for chunk in flat.split(_GATHERED_CHUNK_BYTES // flat.itemsize):
            rows = chunk.repeat(self._size, 1)
            self.allgather(list(map(view_as_bytes, rows)), guard)
            reduce_tensors(list(rows), op, chunk)

    def broadcast(self, flat: Tensor, root: int, guard: TransferGuard) -> None:
        _run_work(lambda: self._process_group.broadcast(flat, root), guard)

    def allgather(self, parts: Sequence[Tensor], guard: TransferGuard) -> None:
        for root, part in enumerate(parts):
            if len(part):
                self.broadcast(part, root, guard)

    def alltoall(
        self, output: Tensor, source: Tensor, byte_counts: list[list[int]], guard: TransferGuard
    ) -> None:
        splits = [row[self._rank] for row in byte_counts], byte_counts[self._rank]
        _run_work(lambda: self._process_group.all_to_all_single(output, source, *splits), guard)

    def close(self) -> None:
        self._process_group = None  # Gloo closes its connections only when it is freed
        if abort := self._abort():
            wait([abort], _ABORT_TIMEOUT_SECONDS)  # until then, the device may write to tensors


def _run_work(enqueue: Callable[[], dist.Work], guard: TransferGuard) -> None:
    """Waits for the work by polling, so that a peer's failure can end the wait."""
    start_time = time.monotonic()
    try:
        work = enqueue()
        while not work.is_completed():
            guard.check_peers()
            time.sleep(_POLL_INTERVAL_SECONDS * (time.monotonic() > start_time + _SPIN_SECONDS))
        work.wait()
    except RuntimeError:
        deadline = time.monotonic() + _DEATH_NOTICE_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            guard.check_peers()
            time.sleep(_POLL_INTERVAL_SECONDS)
        raise
