"""The backend's process group, which validates arguments and delegates to `transfers`."""

import secrets
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nbdist.collectives.group import Group
from nbdist.collectives.operands import copy_to_host, unwrap_tensor, view_as_array
from nbdist.collectives.point_to_point import ReceiveHandle, get_mailbox
from nbdist.collectives.world import get_world
from nbdist.compat.torch import disable_dynamo
from nbdist.compat.torch_distributed import is_process_group_registered
from nbdist.system import accelerator

from . import transfers
from .arguments import (
    OPERATOR_NAMES,
    count_split_elements,
    get_peer_world_ranks,
    get_same_dtype_views,
    get_views,
    require_element_count,
    require_one_per_rank,
    resolve_operator,
    resolve_root,
    to_list,
)
from .dispatch import PreparedCall, dispatch_collective, module_tracker
from .work import ReceiveWork, Work

BACKEND_NAME = "nbdist"
DEVICE_TYPES = ["cpu", *filter(None, [accelerator.get_device_type()])]


class ProcessGroup(dist.ProcessGroup):
    """Adapts an nbdist `Group` to torch.distributed, which dictates the methods and their names."""

    def __init__(self, group: Group) -> None:
        super().__init__(group.rank, group.size)
        self.group = group
        self._name = ""
        self._context_id = 0
        """Part of each point-to-point tag, so that different groups' messages never match."""
        if group is not get_world():  # creating the default group must not be a collective
            self._context_id = group.exchange_objects(secrets.randbits(63), "new_group")[0]
        self._completed_work = Work(None)

    def allreduce(self, tensors: Any, opts: Any = None) -> Any:  # type: ignore[override]
        """The most frequent call, so a synchronous one on a plain CPU tensor has a fast path."""
        if getattr(opts, "asyncOp", True):
            return self._start_allreduce(tensors, opts)
        if self._try_fast_allreduce(tensors[0], opts):
            return self._completed_work
        return self.allreduce_coalesced(tensors, opts=opts)

    @disable_dynamo
    def _start_allreduce(self, tensors: Any, opts: Any) -> Any:
        """DDP's calls, in a backward pass, take the fast path or else overlap with the pass."""
        if not (opts and module_tracker.is_bw and len(tensors) == 1):
            return self.allreduce_coalesced(tensors, opts=opts)
        may_overlap = self.group.spans_hosts  # a network transfer needs no spare CPU
        if not may_overlap and self._try_fast_allreduce(tensors[0], opts):
            return Work(tensors)
        return self.allreduce_coalesced(tensors, opts=opts, may_overlap=may_overlap)

    def _try_fast_allreduce(self, tensor: Tensor, opts: Any) -> bool:
        try:
            array = tensor.numpy() if tensor.is_cpu else None
        except TypeError, RuntimeError:  # for example, the tensor requires a gradient
            array = None
        return self.group.try_fast_allreduce(array, OPERATOR_NAMES.get(opts.reduceOp.op.value))

    @dispatch_collective
    def allreduce_coalesced(self, tensors: Any, op: Any = None, *, opts: Any) -> PreparedCall:
        tensors = to_list(tensors)
        if any(tensor.is_sparse for tensor in tensors):
            if (op := resolve_operator(op or opts, [])) != "sum":
                raise ValueError(f"sparse tensors support only ReduceOp.SUM, got {op}")
            transfer = partial(transfers.allreduce_sparse, self.group, tensors)
            return tensors, accelerator.bind_to_current_stream(tensors[0].device, transfer)
        views = get_views(tensors)
        op = resolve_operator(op or opts, views)
        return tensors, partial(transfers.allreduce, self.group, views, op)

    @dispatch_collective
    def reduce(self, tensors: Any, *, opts: Any) -> PreparedCall:
        [view] = get_views(tensors)
        op, root = resolve_operator(opts, [view]), resolve_root(self.group, opts)
        return tensors, partial(transfers.reduce, self.group, view, op, root)

    @dispatch_collective
    def broadcast(self, tensors: Any, root: int | None = None, *, opts: Any) -> PreparedCall:
        [view] = get_views(tensors)
        root = root or resolve_root(self.group, opts)
        return tensors, partial(transfers.broadcast, self.group, view, root)

    @dispatch_collective
    def barrier(self, *, opts: Any) -> PreparedCall:
        return [], partial(transfers.run_barrier, self.group, "barrier")

    @dispatch_collective
    def allgather(self, outputs: Any, inputs: Any, *, opts: Any) -> PreparedCall:
        outputs = outputs if isinstance(outputs[0], Tensor) else outputs[0]
        require_one_per_rank(self.group, outputs)
        *targets, source = get_same_dtype_views([*outputs, *to_list(inputs)])
        require_element_count(targets[self.group.rank], source.numel())
        return outputs, partial(transfers.all_gather_list, self.group, targets, source)

    @dispatch_collective
    def allgather_coalesced(self, outputs: Any, inputs: Any, *, opts: Any) -> PreparedCall:
        """`outputs[rank][index]` receives that rank's `inputs[index]`."""
        outputs_by_input = zip(*require_one_per_rank(self.group, outputs), strict=True)
        steps = []
        for tensor, tensor_outputs in zip(inputs, outputs_by_input, strict=True):
            *targets, source = get_same_dtype_views([*tensor_outputs, tensor])
            require_element_count(targets[self.group.rank], source.numel())
            steps.append(partial(transfers.all_gather_list, self.group, targets, source))
        return [output for row in outputs for output in row], partial(_run_steps, steps)

    @dispatch_collective
    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, *, opts: Any) -> PreparedCall:
        outputs, steps = to_list(outputs), []
        for target, source in map(get_same_dtype_views, zip(outputs, to_list(inputs), strict=True)):
            require_element_count(target, source.numel() * self.group.size)
            steps.append(partial(transfers.all_gather_single, self.group, target, source))
        return outputs, partial(_run_steps, steps)

    all_gather_single = all_gather_single_coalesced

    @dispatch_collective
    def reduce_scatter(self, outputs: Any, inputs: Any, *, opts: Any) -> PreparedCall:
        inputs = require_one_per_rank(self.group, inputs[0])
        target, *sources = get_same_dtype_views([*outputs, *inputs])
        require_element_count(target, sources[self.group.rank].numel())
        op = resolve_operator(opts, sources)
        return outputs, partial(transfers.reduce_scatter_list, self.group, target, sources, op)

    @dispatch_collective
    def reduce_scatter_single_coalesced(
        self, outputs: Any, inputs: Any, *, opts: Any
    ) -> PreparedCall:
        outputs, steps = to_list(outputs), []
        for target, source in map(get_same_dtype_views, zip(outputs, to_list(inputs), strict=True)):
            require_element_count(source, target.numel() * self.group.size)
            op = resolve_operator(opts, [source])
            steps.append(partial(transfers.reduce_scatter_single, self.group, target, source, op))
        return outputs, partial(_run_steps, steps)

    reduce_scatter_single = reduce_scatter_single_coalesced

    @dispatch_collective
    def gather(self, outputs: Any, inputs: Any, *, opts: Any) -> PreparedCall:
        root = resolve_root(self.group, opts)
        outputs = require_one_per_rank(self.group, outputs[0]) if root == self.group.rank else []
        source, *targets = get_same_dtype_views([*inputs, *outputs])
        return outputs, partial(transfers.gather, self.group, targets, source, root)

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Any:
        def split_output() -> list[Tensor]:
            if resolve_root(self.group, opts) != self.group.rank:
                return []
            require_element_count(output, tensor.numel() * self.group.size)
            if not output.is_contiguous():
                raise ValueError(f"gather_tensor must be contiguous, got strides {output.stride()}")
            return list(output.data.view(self.group.size, tensor.numel()))

        return self.gather([self.group.validate_arguments(split_output)], [tensor], opts=opts)

    @dispatch_collective
    def scatter(self, outputs: Any, inputs: Any, *, opts: Any) -> PreparedCall:
        root = resolve_root(self.group, opts)
        inputs = require_one_per_rank(self.group, inputs[0]) if root == self.group.rank else []
        target, *sources = get_same_dtype_views([*outputs, *inputs])
        return outputs, partial(transfers.scatter, self.group, target, sources, root)

    @dispatch_collective
    def alltoall(self, outputs: Any, inputs: Any, *, opts: Any) -> PreparedCall:
        require_one_per_rank(self.group, outputs)
        require_one_per_rank(self.group, inputs)
        views = get_same_dtype_views([*outputs, *inputs])
        targets, sources = views[: self.group.size], views[self.group.size :]
        return outputs, partial(transfers.all_to_all_list, self.group, targets, sources)

    @dispatch_collective
    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        *,
        opts: Any,
    ) -> PreparedCall:
        target, source = get_same_dtype_views([output, tensor])
        receive_counts = count_split_elements(self.group, target, output_splits)
        send_counts = count_split_elements(self.group, source, input_splits)
        return [output], partial(
            transfers.all_to_all_single, self.group, target, source, receive_counts, send_counts
        )

    def send(self, tensors: list[Tensor], destination: int, tag: int) -> Work:
        [tensor], [peer] = get_views(tensors), get_peer_world_ranks(self.group, destination)
        array = copy_to_host(unwrap_tensor(tensor, inplace=True))
        handle = get_mailbox(self.group.host).send(array, peer, (self._context_id, tag))
        return Work(tensors, handle)

    def recv(self, tensors: list[Tensor], source: int | None, tag: int) -> Work:
        [tensor] = get_views(tensors)
        host_buffer = tensor if tensor.is_cpu else torch.empty_like(tensor, device="cpu")

        @torch.inference_mode()
        def copy_to_device() -> None:
            if host_buffer is not tensor:
                tensor.copy_(host_buffer)

        handle = ReceiveHandle(
            view_as_array(host_buffer, inplace=True),
            get_peer_world_ranks(self.group, source),
            (self._context_id, tag),
            accelerator.bind_to_current_stream(tensor.device, copy_to_device),
        )
        get_mailbox(self.group.host).receive(handle)
        return ReceiveWork(tensors, handle, self.group.ranks)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self.recv(tensors, None, tag)

    # The base class delegates the remaining members to a C++ backend, which this group lacks.

    @property
    def _device_types(self) -> list[torch.device]:
        """Empty during construction, or torch would attach a recorder to the C++ backend."""
        is_registered = is_process_group_registered(self)
        return list(map(torch.device, DEVICE_TYPES)) if is_registered else []

    def _get_backend(self, device: torch.device) -> Any:
        return SimpleNamespace(supports_coalescing=False, supports_splitting=False)

    def set_timeout(self, timeout: timedelta) -> None:
        """Ignores `timeout`, because a call fails as soon as a peer cannot complete it."""

    def getBackendName(self) -> str:
        return BACKEND_NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name


def _run_steps(steps: Sequence[Callable[[], None]]) -> None:
    for step in steps:
        step()
