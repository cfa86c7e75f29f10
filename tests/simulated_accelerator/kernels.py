"""The device's operators: each checks its arguments' devices, and runs on their CPU aliases."""

import functools

import torch
from torch._C import DispatchKey, DispatchKeySet

from . import device
from .memory import create_host_alias

aten = torch.ops.aten
_CPU = torch.device("cpu")
_CPU_KEYS = DispatchKeySet(DispatchKey.CPU)
_AUTOCAST_KEYS = DispatchKeySet(DispatchKey.AutocastPrivateUse1)

_METADATA_OPERATORS = """as_strided view _reshape_alias unfold view_as_real view_as_complex
    is_set_to set_.source_Storage set_.source_Storage_storage_offset set_.source_Tensor""".split()  # noqa: SIM905
_COMPOSITE_OPERATORS = "convolution", "convolution_backward"
"""They have no CPU registration, and their generic kernels need a vendor's implementation."""
_HOST_INDEX_OPERATORS = "index.Tensor", "index.Tensor_out", "_index_put_impl_"
_LOW_PRECISION_OPERATORS = """linear matmul mm bmm addmm baddbmm einsum conv1d conv2d conv3d
    scaled_dot_product_attention""".split()  # noqa: SIM905
_FULL_PRECISION_OPERATORS = """softmax.int log_softmax.int layer_norm group_norm mse_loss l1_loss
    nll_loss cross_entropy_loss binary_cross_entropy_with_logits""".split()  # noqa: SIM905

_libraries = []
"""A library's registrations last as long as it does."""


def _get_operator(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


class _HostKernel:
    """Runs one operator on the CPU. Its schema is read at the first call, to keep imports fast."""

    def __init__(self, name):
        self._name = name
        self._operator = None

    def _read_schema(self):
        operator = _get_operator(self._name)
        parameters = operator._schema.arguments
        self._names = [parameter.name for parameter in parameters]
        self._written_names = [parameter.name for parameter in parameters if parameter.is_write]
        self._tensor_indices = [i for i, p in enumerate(parameters) if str(p.type) == "Tensor"]
        self._is_random = "generator" in self._names
        self._operator = operator

    def __call__(self, *args, **kwargs):
        if self._operator is None:
            self._read_schema()
        indices, originals = set(), {}
        if "device" in kwargs:
            device._lazy_init()
            indices.add(device._resolve_index(kwargs["device"]))
            kwargs["device"] = _CPU
        arguments = dict(zip(self._names, args, strict=False), **kwargs)
        for name, value in arguments.items():
            arguments[name] = self._convert_argument(name, value, indices, originals)
        if len(indices) > 1:
            self._raise_device_error(*(f"sim:{index}" for index in sorted(indices)))
        (index,) = indices
        if self._is_random:
            if arguments.get("generator") is not None:
                raise RuntimeError("Expected a 'sim' device type for generator but found 'cpu'")
            arguments["generator"] = device._create_generator(index)

        # Python receives a wrapped number as a number, which may need another overload.
        has_number = any(
            i < len(args) and isinstance(args[i], int | float | complex)
            for i in self._tensor_indices
        )
        if has_number:
            values = list(arguments.values())[: len(args)]
            result = self._operator.overloadpacket(*values, **{n: arguments[n] for n in kwargs})
        else:
            result = self._operator._op(**arguments)

        for name in self._written_names:
            alias = arguments.get(name)
            if (tensor := originals.get(id(alias))) is not None and tensor.shape != alias.shape:
                _copy_tensor(_resize_tensor(tensor, alias.shape), alias.clone())
        return _convert_result(result, device._pools[index], originals)

    def _convert_argument(self, name, value, indices, originals):
        if isinstance(value, list):
            if value and isinstance(value[0], int):
                return value
            return [self._convert_argument(name, item, indices, originals) for item in value]
        if not isinstance(value, torch.Tensor):
            return value
        if not value.is_cpu:
            indices.add(value.get_device())
            alias = create_host_alias(value)
            originals[id(alias)] = value
            return alias
        is_scalar = value.ndim == 0 and name not in self._written_names
        if not (is_scalar or (name == "indices" and self._name in _HOST_INDEX_OPERATORS)):
            self._raise_device_error("sim", f"cpu (argument {name})")
        return value

    def _raise_device_error(self, *devices):
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{' and '.join(devices)}, in aten::{self._name}"
        )


def _convert_result(value, pool, originals):
    if isinstance(value, torch.Tensor):
        original = originals.get(id(value))
        return pool.adopt_tensor(value) if original is None else original
    if isinstance(value, tuple | list):
        return type(value)(_convert_result(item, pool, originals) for item in value)
    return value


def _copy_tensor(target, source, non_blocking=False):
    if isinstance(source, torch.Tensor) and source.is_sim:
        source = create_host_alias(source)
    (create_host_alias(target) if target.is_sim else target).copy_(source)
    return target


def _resize_tensor(tensor, size, memory_format=None):
    if list(tensor.shape) == list(size) and memory_format is None:
        return tensor
    layout = torch.empty(size, device="meta", memory_format=memory_format)
    storage, offset = tensor.untyped_storage(), tensor.storage_offset()
    if (byte_count := (offset + layout.numel()) * tensor.itemsize) > storage.nbytes():
        storage.resize_(byte_count)
    set_storage = aten.set_.source_Storage_storage_offset
    return set_storage.redispatch(_CPU_KEYS, tensor, storage, offset, size, layout.stride())


def _apply_dropout(tensor, probability, is_training):
    """The CPU's kernel would draw from the CPU's generator."""
    keep_probability = 1 if is_training is False else 1 - probability
    mask = torch.empty_like(tensor, dtype=torch.bool).bernoulli_(keep_probability)
    return tensor * mask * (1 / keep_probability if keep_probability else 0), mask


def _run_autocast(name, dtype, *args, **kwargs):
    def cast_value(value):
        if isinstance(value, list):
            return [cast_value(item) for item in value]
        is_eligible = isinstance(value, torch.Tensor) and value.is_sim and value.is_floating_point()
        if is_eligible and value.dtype != torch.float64:
            return value.to(dtype or torch.get_autocast_dtype("sim"))
        return value

    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_KEYS):
        return _get_operator(name)(*map(cast_value, args), **kwargs)


def _run_metadata_kernel(name, *args, **kwargs):
    return _get_operator(name).redispatch(_CPU_KEYS, *args, **kwargs)


def register_kernels():
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    names = [name.removeprefix("aten::") for name in registered if name.startswith("aten::")]
    kernels = {name: _HostKernel(name) for name in [*names, *_COMPOSITE_OPERATORS]}
    kernels |= {name: functools.partial(_run_metadata_kernel, name) for name in _METADATA_OPERATORS}
    kernels |= {
        "copy_": _copy_tensor,
        "_copy_from": lambda source, target, non_blocking=False: _copy_tensor(target, source),
        "resize_": _resize_tensor,
        "set_": lambda tensor: tensor.set_(tensor.new_empty(0)),
        "native_dropout": _apply_dropout,
        "record_stream": lambda tensor, stream: None,
        # Otherwise `Module.to` would replace the parameters instead of assigning their `data`.
        "_has_compatible_shallow_copy_type": lambda first, second: first.layout == second.layout,
    }
    library, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([library, fallbacks])
    for name, kernel in kernels.items():
        library.m.impl(name, "PrivateUse1", kernel, False)  # `impl` adds slow checks

    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for dtype, names in (None, _LOW_PRECISION_OPERATORS), (torch.float, _FULL_PRECISION_OPERATORS):
        for name in names:
            library.impl(name, functools.partial(_run_autocast, name, dtype), "AutocastPrivateUse1")
