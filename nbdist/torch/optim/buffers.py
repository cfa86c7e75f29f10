"""Keeps models' buffers, such as BatchNorm's statistics, equal on all ranks."""

from contextlib import AbstractContextManager
from enum import IntEnum
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from nbdist.collectives.group import Group
from nbdist.collectives.operands import Operand
from nbdist.collectives.reductions import allreduce_active_ranks
from nbdist.compat.torch import copy_tensors, get_tensor_version
from nbdist.compat.torch_storage import get_non_persistent_buffer_names
from nbdist.system.scoped_state import suspend_mappings

from ..batch_norm import SyncBatchNorm

# A larger buffer is usually a constant, such as a mask, so it is sent only after it has changed.
_MAX_SMALL_BUFFER_ELEMENTS = 4096
_FINGERPRINT_SAMPLE_COUNT = 16
_DESCRIPTION = "the averaging of buffers"


class BufferScope(IntEnum):
    """Which buffers a step synchronizes. The ranks use the maximum of their proposals."""

    NONE = 0
    SMALL = 1
    """The small buffers of the optimizer's model."""
    CHANGED = 2
    """Also those that have changed in any wrapped model, such as a GAN's discriminator."""


class BufferSynchronizer:
    """Gives floating-point buffers their mean, and others the first rank's value.

    Buffers that are not persistent are caches, whose shapes may differ by rank, and are left alone.
    `name` is equal on all `ranks`.
    """

    def __init__(self, model: nn.Module | None, name: str, ranks: tuple[int, ...]) -> None:
        self._ranks = ranks
        self._modules = set(model.modules() if model is not None else ())
        small_entries, large_entries = [], []
        for module in model.modules() if model is not None else ():
            if isinstance(module, SyncBatchNorm) and module.group is None:
                continue
            for key, buffer in module.named_buffers(recurse=False):
                if key in get_non_persistent_buffer_names(module) or not _is_writable(buffer):
                    continue
                if buffer.numel() <= _MAX_SMALL_BUFFER_ELEMENTS:
                    small_entries.append((module, key))
                else:
                    large_entries.append((module, key))
        self._small_set = _BufferSet(small_entries, is_large=False)
        self._large_sets = [_BufferSet([entry], is_large=True) for entry in large_entries]
        self._is_prepared = False
        """Whether a scaler's step has synchronized the buffers, ahead of the optimizer's."""
        if small_entries or large_entries:
            _synchronizers[name] = self

    def propose_scope(self) -> BufferScope:
        if not _synchronizers:
            return BufferScope.NONE
        if any(each.has_changed() for each in self._list_conditional_sets().values()):
            return BufferScope.CHANGED
        # A kernel may write to a buffer without a trace, so the model's own are always sent.
        is_current = self._is_prepared and not self._small_set.has_changed()
        return BufferScope.NONE if is_current else BufferScope.SMALL

    def synchronize_buffers(self, scope: int, group: Group, is_early: bool = False) -> None:
        """A collective, which must follow the one in which the ranks agreed on `scope`."""
        self._is_prepared = is_early
        if scope:
            self._small_set.combine_buffers(group)
        if scope == BufferScope.CHANGED:
            sets = self._list_conditional_sets()
            changes = {key: each.has_changed() for key, each in sets.items()}
            gathered = group.active_subgroup.exchange_objects(changes, _DESCRIPTION)
            for key, each in sorted(sets.items()):
                # A dropped optimizer may have been garbage-collected on only some ranks.
                if not all(key in other for other in gathered):
                    each.record_fingerprint()
                elif any(other[key] for other in gathered):
                    each.combine_buffers(group)

    def _list_conditional_sets(self) -> dict[tuple[str, int], _BufferSet]:
        """Returns the sets that are sent only after a change, by keys that the ranks share."""
        sets: dict[tuple[str, int], _BufferSet] = {}
        for name, other in _synchronizers.items():
            if other is self:
                sets |= {(name, index): each for index, each in enumerate(self._large_sets)}
            elif other._ranks == self._ranks and not other._modules <= self._modules:
                all_sets = enumerate([other._small_set, *other._large_sets])
                sets |= {(name, index): each for index, each in all_sets}
        return sets


_synchronizers = WeakValueDictionary[str, BufferSynchronizer]()


def suspend_synchronizers() -> AbstractContextManager[None]:
    """The block's optimizers and the others never synchronize each other's buffers."""
    return suspend_mappings(_synchronizers)


class _BufferSet:
    """Buffers that are sent together. A module may replace or remove one at any time."""

    def __init__(self, entries: list[tuple[nn.Module, str]], is_large: bool) -> None:
        self._entries = entries
        self._is_large = is_large
        self._flat_copy: _FlatCopy | None = None
        self.record_fingerprint()

    def has_changed(self) -> bool:
        return self._fingerprint != self._compute_fingerprint(self._list_buffers())

    def record_fingerprint(self) -> None:
        self._fingerprint = self._compute_fingerprint(self._list_buffers())

    def combine_buffers(self, group: Group) -> None:
        if not self._entries or not (buffers := self._list_buffers()):
            return
        flat_copy = self._flat_copy
        if flat_copy is None or flat_copy.layout != _describe_layout(buffers):
            flat_copy = _FlatCopy(buffers)
        flat_copy.combine_tensors(group)
        self._flat_copy = None if self._is_large else flat_copy
        self._fingerprint = self._compute_fingerprint(buffers)

    def _list_buffers(self) -> list[Tensor]:
        buffers = (getattr(module, name, None) for module, name in self._entries)
        return [buffer for buffer in buffers if buffer is not None]

    def _compute_fingerprint(self, buffers: list[Tensor]) -> list[object]:
        """Samples large buffers, since a write to `data` or by a kernel leaves the version."""
        fingerprint: list[object] = [(b.data_ptr(), get_tensor_version(b)) for b in buffers]
        for buffer in buffers if self._is_large else ():
            stride = buffer.numel() // _FINGERPRINT_SAMPLE_COUNT + 1
            fingerprint.append(repr(buffer.flatten()[::stride].tolist()))  # NaN equals itself
        return fingerprint


class _FlatCopy:
    """The memory in which `buffers` are reduced. In float64, a mean of equal values is exact."""

    def __init__(self, buffers: list[Tensor]) -> None:
        self.layout = _describe_layout(buffers)
        # Writing to `data` leaves the versions that a pending backward pass will check.
        tensors = [torch.view_as_real(b.data) if b.is_complex() else b.data for b in buffers]
        floats = [tensor for tensor in tensors if tensor.is_floating_point()]
        integers = [tensor for tensor in tensors if not tensor.is_floating_point()]
        device = tensors[0].device
        self._floats, float_views = _allocate_views(floats, torch.float64, device)
        self._integers, integer_views = _allocate_views(integers, torch.int64, device)
        self._tensors, self._views = floats + integers, float_views + integer_views
        self._operand = Operand((self._floats, self._integers), inplace=True)

    def combine_tensors(self, group: Group) -> None:
        active = group.active_subgroup
        copy_tensors(self._views, self._tensors)
        if active.rank != 0:
            self._integers.zero_()
        allreduce_active_ranks(group, self._operand, "sum", True, lambda: _DESCRIPTION)
        self._floats /= active.size
        copy_tensors(self._tensors, self._views)


def _is_writable(buffer: Tensor) -> bool:
    return buffer.layout == torch.strided and not buffer.is_quantized and 0 not in buffer.stride()


def _describe_layout(buffers: list[Tensor]) -> list[object]:
    return [(buffer.data_ptr(), buffer.shape) for buffer in buffers]


def _allocate_views(
    tensors: list[Tensor], dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, list[Tensor]]:
    """Returns a flat tensor, and a view of it with the shape of each of `tensors`."""
    sizes = [tensor.numel() for tensor in tensors]
    flat = torch.empty(sum(sizes), dtype=dtype, device=device)
    parts = flat.split(sizes) if tensors else ()
    return flat, [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
