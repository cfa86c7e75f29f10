"""simccl: the device's default c10d backend. Each collective is one all-to-all exchange."""

import functools

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend
from torch._prims_common import suggest_memory_format

from . import device
from .communicator import Communicator, Work
from .memory import create_host_alias

_REDUCTIONS = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PREMUL_SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
}


def _encode_tensor(tensor):
    if tensor is None or not tensor.numel():
        return b""
    payload = bytearray(tensor.nbytes)
    torch.frombuffer(payload, dtype=tensor.dtype).view(tensor.shape).copy_(
        create_host_alias(tensor)
    )
    return payload


def _require_contiguous(tensor):
    if not tensor.is_contiguous(memory_format=suggest_memory_format(tensor)):
        raise ValueError("Tensors must be contiguous")


def _write_payloads(tensor, payloads, reduction=None):
    """Stores the only payload in `tensor`, or the reduction of all of them, in rank order."""
    if any(len(payload) != tensor.nbytes for payload in payloads):
        raise ValueError(f"expected {tensor.nbytes} bytes, got {list(map(len, payloads))}")
    if not tensor.numel():
        return
    parts = [torch.frombuffer(payload, dtype=tensor.dtype) for payload in payloads]
    name, factor = reduction or ("SUM", 1)
    result = functools.reduce(_REDUCTIONS[name], parts)
    if name == "AVG":
        result = result / len(parts)
    elif name == "PREMUL_SUM":
        result = result * factor
    create_host_alias(tensor).copy_(result.view(tensor.shape))


def _get_reduction(options):
    if (name := options.reduceOp.op.name) not in _REDUCTIONS:
        raise ValueError(f"Cannot use ReduceOp.{name} with simccl")
    return name, options.reduceOp.factor if name == "PREMUL_SUM" else 1


class SimcclBackend(Backend):
    """Like NCCL, it creates its communicator at the first call, unless given a `device_id`."""

    supports_reconfigure = True

    def __init__(self, group_options, backend_options=None):
        super().__init__(group_options.group_rank, group_options.group_size)
        self._store = group_options.store
        self._options = Backend.Options("simccl", group_options.timeout)
        self._ranks = range(self.size())
        self._communicator = self._next_communicator = None
        self._is_aborted = False
        if bound_device := group_options.process_group.bound_device_id:
            self.eager_connect_single_device(bound_device)

    @property
    def options(self):
        return self._options

    def getBackendName(self):
        return "simccl"

    def set_timeout(self, timeout):
        self._options._timeout = timeout

    def eager_connect_single_device(self, location):
        self._connect_communicator([torch.empty(0, device=location)], self._ranks)

    def abort(self):
        self._is_aborted = True
        if self._communicator:
            self._communicator.abort()

    def shutdown(self):
        if self._communicator:
            self._communicator.wait_for_works()
        self.abort()

    def get_reconfigure_handle(self):
        if not self._next_communicator:
            index = self._communicator.device_index if self._communicator else None
            self._next_communicator = self._create_communicator(device._resolve_index(index))
        return self._next_communicator.handle

    def reconfigure(self, options):
        handles = list(options.handles)
        if len(handles) != self.size() or handles[self.rank()] != self.get_reconfigure_handle():
            raise ValueError("simccl cannot change a group's size or ranks in reconfigure")
        self.abort()
        self._communicator, self._next_communicator = self._next_communicator, None
        self._communicator.peer_handles = dict(enumerate(handles))
        self._is_aborted = False
        return self.barrier()

    def barrier(self, options=None):
        return self._exchange_tensors("barrier", {}, {})

    def broadcast(self, tensors, options):
        _require_contiguous(tensors[0])
        inputs = dict.fromkeys(self._ranks, tensors[0]) if self.rank() == options.rootRank else {}
        return self._exchange_tensors("broadcast", inputs, {options.rootRank: tensors[0]})

    def allreduce(self, tensors, options):
        _require_contiguous(tensors[0])
        return self._reduce_tensors("allreduce", tensors * self.size(), tensors[0], options)

    def reduce(self, tensors, options):
        output = tensors[0] if self.rank() == options.rootRank else None
        return self._reduce_tensors("reduce", tensors * self.size(), output, options)

    def reduce_scatter(self, outputs, inputs, options):
        return self._reduce_tensors("reduce_scatter", inputs[0], outputs[0], options)

    def reduce_scatter_single(self, output, tensor, options):
        return self._reduce_tensors("reduce_scatter", self._split_tensor(tensor), output, options)

    def allgather(self, outputs, inputs, options):
        return self._exchange_lists("allgather", inputs * self.size(), outputs[0])

    def all_gather_single(self, output, tensor, options):
        outputs = self._split_tensor(output)
        return self._exchange_lists("allgather", [tensor] * self.size(), outputs, [output])

    def gather(self, outputs, inputs, options):
        outputs = dict(enumerate(outputs[0] if outputs else ()))
        return self._exchange_tensors("gather", {options.rootRank: inputs[0]}, outputs)

    def scatter(self, outputs, inputs, options):
        inputs = dict(enumerate(inputs[0] if inputs else ()))
        return self._exchange_tensors("scatter", inputs, {options.rootRank: outputs[0]})

    def alltoall(self, outputs, inputs, options):
        return self._exchange_lists("alltoall", inputs, outputs)

    def all_to_all_single(self, output, tensor, output_sizes, input_sizes, options):
        inputs = self._split_tensor(tensor, input_sizes)
        outputs = self._split_tensor(output, output_sizes)
        return self._exchange_lists("alltoall", inputs, outputs, [output])

    def allreduce_coalesced(self, tensors, options):
        return self._join_works([self.allreduce([tensor], options) for tensor in tensors])

    def all_gather_single_coalesced(self, outputs, inputs, options):
        call = functools.partial(self.all_gather_single, options=options)
        return self._join_works(list(map(call, outputs, inputs)))

    def reduce_scatter_single_coalesced(self, outputs, inputs, options):
        call = functools.partial(self.reduce_scatter_single, options=options)
        return self._join_works(list(map(call, outputs, inputs)))

    def send(self, tensors, peer, tag):
        communicator = self._connect_communicator(tensors, [peer])

        def send_tensor():
            communicator.send_message(peer, "send", _encode_tensor(tensors[0]), is_collective=False)

        return communicator.submit_work(Work(send_tensor, tensors), f"send {peer}")

    def recv(self, tensors, peer, tag):
        communicator = self._connect_communicator(tensors, [peer])

        def receive_tensor():
            payload = communicator.receive_message(peer, "send", is_collective=False)
            _write_payloads(tensors[0], [payload])

        return communicator.submit_work(Work(receive_tensor, tensors), f"recv {peer}")

    def _create_communicator(self, device_index):
        return Communicator(self.rank(), self.size(), device_index, self._options)

    def _connect_communicator(self, tensors, peers):
        devices = {tensor.device for tensor in tensors}
        if any(location.type != "sim" for location in devices):
            raise ValueError(f"simccl takes only sim tensors, got {devices}")
        if self._is_aborted:
            raise dist.DistBackendError(
                f"the simccl communicator of rank {self.rank()} was aborted"
            )
        if not self._communicator:
            index = device._resolve_index(next(iter(devices), None))
            self._communicator = self._create_communicator(index)
        communicator = self._communicator
        if any(location.index != communicator.device_index for location in devices):
            raise ValueError(f"this group uses sim:{communicator.device_index}, got {devices}")
        communicator.connect_peers(peers, self._store)
        return communicator

    def _split_tensor(self, tensor, row_counts=()):
        _require_contiguous(tensor)
        tensor = tensor.detach()
        return tensor.split(row_counts) if row_counts else tensor.view(self.size(), -1).unbind()

    def _submit_exchange(self, signature, inputs, outputs, write_outputs):
        """Sends `inputs[peer]` to each peer, and passes what they sent to `write_outputs`."""
        communicator = self._connect_communicator([*inputs.values(), *outputs], self._ranks)
        ranks = self._ranks

        def exchange_payloads():
            for peer in ranks:
                payload = _encode_tensor(inputs.get(peer))
                communicator.send_message(peer, signature, payload, is_collective=True)
            write_outputs(
                [communicator.receive_message(p, signature, is_collective=True) for p in ranks]
            )

        return communicator.submit_work(Work(exchange_payloads, outputs), "collective")

    def _exchange_tensors(self, name, inputs, outputs, results=None):
        def write_outputs(payloads):
            for peer, output in outputs.items():
                _write_payloads(output, [payloads[peer]])

        return self._submit_exchange(name, inputs, results or [*outputs.values()], write_outputs)

    def _exchange_lists(self, name, inputs, outputs, results=None):
        inputs, outputs = dict(enumerate(inputs)), dict(enumerate(outputs))
        return self._exchange_tensors(name, inputs, outputs, results)

    def _reduce_tensors(self, name, inputs, output, options):
        reduction, outputs = _get_reduction(options), [] if output is None else [output]

        def write_outputs(payloads):
            for tensor in outputs:
                _write_payloads(tensor, payloads, reduction)

        signature = name, sum(tensor.nbytes for tensor in inputs)
        return self._submit_exchange(signature, dict(enumerate(inputs)), outputs, write_outputs)

    def _join_works(self, works):
        tensors = [tensor for work in works for tensor in work.result()]
        joined = Work(lambda: [work.wait() for work in works], tensors)
        return self._communicator.submit_work(joined, "collective")


def register_backend():
    dist.Backend.register_backend("simccl", SimcclBackend, extended_api=True, devices=["sim"])
