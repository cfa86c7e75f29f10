"""Broadcasts and compares the ranks' model and optimizer state."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from itertools import zip_longest

import torch
from torch.optim import Optimizer

from nbdist.collectives import allreduce, broadcast, broadcast_object
from nbdist.collectives.group import Group
from nbdist.collectives.operands import describe_without_device_index
from nbdist.collectives.world import get_world
from nbdist.errors import MismatchError
from nbdist.system.accelerator import is_on_device
from nbdist.system.rank_format import format_rank_table

_INTEGER_DTYPES_BY_ITEMSIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def broadcast_parameters(
    parameters: torch.nn.Module | Mapping[str, torch.Tensor],
    root: int = 0,
    *,
    group: Group | None = None,
) -> None:
    """Overwrites every rank's parameters and buffers with those of `root`, in place.

    Args:
        parameters: A model, or tensors by name.
        root: The rank whose values are sent.
        group: The participating ranks. By default, all.

    Raises:
        MismatchError: Names, dtypes, shapes or device types differ between ranks.

    Example:
        >>> if nbdist.rank() == 0:
        ...     model.load_state_dict(torch.load("model.pt"))
        >>> broadcast_parameters(model)
    """
    group = group or get_world()
    if isinstance(parameters, torch.nn.Module):
        tensors = get_named_tensors(parameters)
    else:
        tensors = dict(parameters)
    descriptions = [
        f"{name}: {describe_without_device_index(tensor)}" for name, tensor in tensors.items()
    ]
    require_equal_across_ranks(descriptions, "models", group)
    _broadcast_tensors(tensors.values(), root, group)


def broadcast_optimizer_state(
    optimizer: Optimizer, root: int = 0, *, group: Group | None = None
) -> None:
    """Overwrites every rank's optimizer state and hyperparameters with those of `root`.

    Args:
        optimizer: A plain or wrapped optimizer, which is modified in place.
        root: The rank whose `state_dict()` is sent.
        group: The participating ranks. By default, all.

    Example:
        >>> if nbdist.rank() == 0:
        ...     optimizer.load_state_dict(torch.load("optimizer.pt"))
        >>> broadcast_optimizer_state(optimizer)
    """
    group = group or get_world()
    state = optimizer.state_dict()
    # Tensors that all ranks have are overwritten in place, since a GPU may not fit a second state.
    tensors = {
        (index, name): value
        for index, entries in state["state"].items()
        if isinstance(entries, dict)  # an optimizer may keep other values under its own keys
        for name, value in entries.items()
        if isinstance(value, torch.Tensor) and is_on_device(value) and is_plain_tensor(value)
    }
    layout = {key: (tensor.dtype, tensor.shape) for key, tensor in tensors.items()}
    layouts = group.exchange_objects(layout, "the broadcast of an optimizer's state")
    keys = [key for key in layouts[0] if all(key in other for other in layouts)]
    common = {key: tensors[key] for key in keys if len({other[key] for other in layouts}) == 1}
    _broadcast_tensors(common.values(), root, group)
    for index, name in common:  # the inner dicts are the optimizer's own
        state["state"][index] = {k: v for k, v in state["state"][index].items() if k != name}
    state = broadcast_object(state, root, group=group)
    if group.host.rank != root:
        for (index, name), tensor in common.items():
            state["state"][index][name] = tensor
        optimizer.load_state_dict(state)


def _broadcast_tensors(tensors: Collection[torch.Tensor], root: int, group: Group) -> None:
    """Sends a GPU's tensors singly, which needs no buffer after that GPU has run out of memory."""
    broadcast([x for x in tensors if not is_on_device(x)], root, inplace=True, group=group)
    for tensor in filter(is_on_device, tensors):
        broadcast(tensor, root, inplace=True, group=group)


def detect_weight_mismatch(parameters: Iterable[torch.Tensor], group: Group) -> bool:
    """Returns whether the checksum of `parameters` differs by rank. A collective."""
    checksum = compute_checksum(parameters)
    maximum, negated_minimum = allreduce((checksum, -checksum), "max", group=group)
    return bool(maximum != -negated_minimum)


def compute_checksum(tensors: Iterable[torch.Tensor]) -> int:
    """Returns a sum of the bits of `tensors`."""
    sums_by_device: defaultdict[torch.device, list[torch.Tensor]] = defaultdict(list)
    for tensor in map(torch.Tensor.detach, tensors):
        real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        bits = real.view(_INTEGER_DTYPES_BY_ITEMSIZE[real.itemsize])
        sums_by_device[bits.device].append(bits.sum(dtype=bits.dtype))
    return sum(sum(torch.stack(sums).tolist()) for sums in sums_by_device.values()) % 2**62


def is_plain_tensor(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is dense, has its own values, and counts its in-place writes."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested or tensor.is_inference())
        and _has_memory(tensor)
    )


def is_sharded(value: object) -> bool:
    """Whether `value` is a DTensor. It does not import that class, which is slow."""
    return isinstance(value, torch.Tensor) and hasattr(value, "device_mesh")


def _has_memory(tensor: torch.Tensor) -> bool:
    """FSDP frees the storage of live tensors, and reading one of those crashes the process."""
    try:
        return tensor.untyped_storage().nbytes() > 0 or not tensor.numel()
    except RuntimeError:  # the wrappers of `torch.func` have no storage
        return False


def list_parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def get_named_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict([*model.named_parameters(), *model.named_buffers()])


def require_equal_across_ranks(descriptions: list[str], subject: str, group: Group) -> None:
    """Raises `MismatchError` unless `descriptions` is equal on all ranks. A collective.

    `subject` is the plural noun by which the error names what was compared.
    """
    descriptions_by_rank = group.exchange_objects(descriptions, f"the comparison of {subject}")
    for entries in zip_longest(*descriptions_by_rank, fillvalue="(no entry)"):
        if len(set(entries)) > 1:
            table = format_rank_table(dict(zip(group.ranks, entries, strict=True)))
            raise MismatchError(
                f"the ranks have different {subject}. The first difference is\n{table}\n"
                f"Use identical {subject} on all ranks."
            )
