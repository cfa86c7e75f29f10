"""torch's private names for copying tensors between processes: storages and module buffers."""

from typing import Any

lazy import torch


def get_untyped_storage(storage: Any) -> Any:
    """Unwraps a TypedStorage, and returns anything else unchanged.

    The public `untyped()` issues a deprecation warning.
    """
    return getattr(storage, "_untyped_storage", storage)


def create_typed_storage(storage: Any, dtype: torch.dtype) -> torch.TypedStorage:
    """Wraps the memory of `storage`, which may be typed or untyped, without copying it.

    torch still rebuilds pickled tensors from a TypedStorage. `_internal` suppresses its deprecation
    warning.
    """
    untyped_storage = get_untyped_storage(storage)
    return torch.TypedStorage(wrap_storage=untyped_storage, dtype=dtype, _internal=True)


def get_non_persistent_buffer_names(module: torch.nn.Module) -> set[str]:
    """The direct buffers that were registered with `persistent=False`.

    They cannot be derived from `state_dict()`, whose keys hooks and subclasses may change.
    """
    return module._non_persistent_buffers_set
