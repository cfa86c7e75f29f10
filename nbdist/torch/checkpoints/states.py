"""Converts a user's object to an `Entry` and tensors by key, and back."""

import io
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from nbdist.serialization.pickling import Pickler, dumps
from nbdist.system.accelerator import is_on_device

from ..optimizer import DistributedOptimizer
from ..state import is_plain_tensor, list_parameters
from .records import Kind

_COMPILED_ATTRIBUTE = "_orig_mod"


def get_kind(value: object) -> Kind:
    if isinstance(value, Module):
        return "model"
    if isinstance(value, Optimizer):
        return "optimizer"
    has_state = not isinstance(value, type) and "state_dict" in dir(value)
    return "stateful object" if has_state else "plain value"


def get_state(value: Any) -> Any:
    """A model's keys are those that it would have without DDP and `torch.compile`."""
    if isinstance(value, Module):
        return {strip_wrappers(value, key): item for key, item in value.state_dict().items()}
    return value if get_kind(value) == "plain value" else value.state_dict()


def set_state(target: Any, state: Any) -> None:
    if isinstance(target, Module):
        own_state = target.state_dict()  # which has the modules' versions as an attribute
        own_state.update({key: state[strip_wrappers(target, key)] for key in own_state})
        state = own_state
    target.load_state_dict(state)


def strip_wrappers(model: Module, key: str) -> str:
    names, module = [], model
    for name in key.split("."):
        inner = getattr(module, _COMPILED_ATTRIBUTE, module)
        is_parallel = isinstance(inner, DistributedDataParallel | DataParallel)
        if name != _COMPILED_ATTRIBUTE and not (is_parallel and name == "module"):
            names.append(name)
        module = getattr(module, name, module)
    return ".".join(names)


def describe_layout(value: object, state: Any) -> dict[str, str]:
    """Returns what must match for `load_state_dict` to succeed and to be right."""
    if isinstance(value, Module):
        return {repr(key): _describe_shape(item) for key, item in state.items()}
    if not isinstance(value, Optimizer):
        return {}
    layout = {
        f"parameter {index} of group {group_index}": _describe_shape(parameter)
        for group_index, group in enumerate(value.param_groups)
        for index, parameter in enumerate(group["params"])
    }
    plain = value.optimizer if isinstance(value, DistributedOptimizer) else value
    classes = (cls for cls in type(plain).__mro__ if cls.__module__.startswith("torch.optim."))
    return {"the base class": next(classes).__name__} | layout


def list_tensors(state: Any, key: str) -> Iterator[tuple[str, Tensor]]:
    """Yields the dense tensors in nested dicts, lists and tuples, with their paths from `key`."""
    if isinstance(state, Tensor):
        if isinstance(state, DTensor) or _is_dense(state):
            yield key, state
    elif isinstance(state, dict | list | tuple):
        for name, item in state.items() if isinstance(state, dict) else enumerate(state):
            if not isinstance(item, int | float | str):
                yield from list_tensors(item, f"{key}.{name}")


def pickle_state(name: str, state: Any, tensors: dict[str, Tensor]) -> bytes:
    """Adds the tensors of `state` to `tensors`, and pickles the rest."""
    references = {}
    for key, tensor in list_tensors(state, name):
        while key in tensors:  # as for {"a.b": x, "a": {"b": y}}
            key += "'"
        has_partial = isinstance(tensor, DTensor) and any(p.is_partial() for p in tensor.placements)
        tensors[key] = (tensor.full_tensor() if has_partial else tensor).detach()  # type: ignore[attr-defined]
        references[id(tensor)] = key, is_on_device(tensor), tensor.requires_grad

    class StatePickler(Pickler):
        def persistent_id(self, value: object) -> object:
            return references.get(id(value))

    with io.BytesIO() as file:
        try:
            StatePickler(file).dump(state)
        except Exception as error:
            raise TypeError(f"{name}= cannot be saved, since it does not pickle: {error}") from None
        return file.getvalue()


def unpickle_state(
    data: bytes, read_tensor: Callable[[str], Tensor], get_device: Callable[[], Any] | None
) -> Any:
    """Tensors that were on a GPU go to `get_device()`, if that is given."""

    class StateUnpickler(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> Tensor:
            key, was_on_gpu, requires_grad = reference
            tensor = read_tensor(key)
            tensor = tensor.to(get_device()) if was_on_gpu and get_device else tensor
            return tensor.requires_grad_(requires_grad)

    return StateUnpickler(io.BytesIO(data)).load()


def find_templates(name: str, target: Any, state: Any) -> Callable[[str], Tensor | None]:
    """Returns a function that finds the tensor of `target` whose sharding a saved tensor needs."""
    templates = dict(list_tensors(state, name))
    parameters = list_parameters(target) if isinstance(target, Optimizer) else []
    # A new optimizer has no state yet.
    by_prefix = {f"{name}.state.{index}": p for index, p in enumerate(parameters)}
    return lambda key: templates.get(key, by_prefix.get(key.rpartition(".")[0]))


def are_states_equal(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(
            are_states_equal(item, second[key]) for key, item in first.items()
        )
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(are_states_equal, first, second))
    if isinstance(first, DTensor):  # each rank's record refers to the same whole tensor
        return True
    if isinstance(first, Tensor):
        first, second = ((t.shape, t.dtype, _get_bytes(t)) for t in (first, second))
    if isinstance(first, set | frozenset | tuple):
        return bool(first == second)
    return dumps(first) == dumps(second)


def _get_bytes(tensor: Tensor) -> bytes:
    return tensor.detach().to_dense().cpu().reshape(-1).view(torch.uint8).numpy().tobytes()


def _is_dense(tensor: Tensor) -> bool:
    if torch.nn.parameter.is_lazy(tensor):
        return False
    return tensor.is_inference() or is_plain_tensor(tensor)


def _describe_shape(value: object) -> str:
    """A lazy module's parameter takes any shape, which is an empty description."""
    has_shape = isinstance(value, Tensor) and not torch.nn.parameter.is_lazy(value)
    return f"shape {tuple(value.shape)}" if has_shape else ""  # type: ignore[attr-defined]
