"""Selects and creates the device backend of a group."""

import os
import secrets
from collections.abc import Callable

import torch

from nbdist.system.accelerator import get_device_uuid

from .backend import DeviceBackend
from .group_interface import DeviceGroup
from .process_group import ProcessGroupBackend
from .shared_buffers import create_ipc_backend, create_pinned_backend
from .staging import StagingBackend

_BACKEND_VARIABLE = "NBDIST_GPU_TRANSPORT"
_BACKEND_FACTORIES: dict[str, Callable[[DeviceGroup, torch.device], DeviceBackend]] = {
    "nccl": ProcessGroupBackend,  # or whichever library is the device's own
    "gloo": StagingBackend,
    "ipc": create_ipc_backend,
    "pinned": create_pinned_backend,
}


def create_backend(group: DeviceGroup, device: torch.device) -> tuple[DeviceBackend, int]:
    """A collective. Also returns a nonzero id that is equal on all ranks of this backend."""
    proposal = 1 + secrets.randbits(63), _get_requested_backend(), get_device_uuid(device)
    proposals = group.exchange_objects(proposal, "the selection of a GPU transport")
    backend_id, requested_name, _ = proposals[0]
    device_count = len({device_id for *_, device_id in proposals})
    name = _select_backend(group, device_count, requested_name)
    with torch.inference_mode(False):  # its tensors are also used outside inference mode
        return _BACKEND_FACTORIES[name](group, device), backend_id


def _get_requested_backend() -> str:
    name = os.environ.get(_BACKEND_VARIABLE, "").strip().lower()
    if name and name not in _BACKEND_FACTORIES:
        names = ", ".join(_BACKEND_FACTORIES)
        raise ValueError(f"{_BACKEND_VARIABLE} must be one of {names}, not {name!r}")
    return name


def _select_backend(group: DeviceGroup, device_count: int, requested_name: str) -> str:
    if requested_name and not (group.spans_hosts and requested_name in ("ipc", "pinned")):
        return requested_name
    if device_count == group.size > 1:
        return "nccl"
    return "gloo" if group.spans_hosts else "ipc" if device_count == 1 < group.size else "pinned"
