"""torch's private names for undoing changes to a tensor: copy-on-write storages, and hooks.

A lazy clone shares its source's memory until either is accessed for writing. So it is a backup
that costs nothing for data that is only read. torch has no public equivalent.
"""

lazy import torch

HOOK_ATTRIBUTES = ("_backward_hooks", "_post_accumulate_grad_hooks")
"""The attributes of a tensor that hold a dictionary of hooks, or None before the first hook."""


def clone_lazily(tensor: torch.Tensor) -> torch.Tensor:
    """The storage must have been allocated by torch, and have no NumPy view."""
    return torch._lazy_clone(tensor)


def is_copy_on_write(tensor: torch.Tensor) -> bool:
    """After `clone_lazily`, False means that the storage has been accessed for writing."""
    return bool(torch._C._is_cow_tensor(tensor))


def swap_memory(first: torch.Tensor, second: torch.Tensor) -> None:
    """Exchanges the memory of two storages of equal size, for all of their views."""
    first.untyped_storage()._swap_data_ptr_(second.untyped_storage())  # type: ignore[attr-defined]
