"""Patches of PyTorch-Ignite. This module does not import Ignite."""

import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from nbdist.system.accelerator import count_devices
from nbdist.system.import_hook import call_after_import
from nbdist.system.method_hooks import call_before_method, wrap_method

_NATIVE_MODEL = "ignite.distributed.comp_models.native:_NativeDistModel"


def call_before_sync(callback: Callable[[], object]) -> None:
    """Calls `callback()` whenever Ignite looks for a running process group."""
    call_before_method(f"{_NATIVE_MODEL}.create_from_context", callback)


def discard_ignite_context() -> None:
    """Makes Ignite look for a process group again. `idist.finalize` would destroy the group."""
    utils = sys.modules["ignite.distributed.utils"]
    utils._set_model(utils._SerialModel())


def patch_process_count(backend_name: str, get_local_size: Callable[[], int]) -> None:
    """Tells Ignite the number of ranks on this host, on `backend_name`.

    Ignite would count them through a new Gloo group, so that its first call would be a collective.
    """

    def count_processes(original: Callable[[Any], int], model: Any) -> int:
        return get_local_size() if model.backend() == backend_name else original(model)

    wrap_method(f"{_NATIVE_MODEL}._compute_nproc_per_node", count_processes)


def patch_auto_model(backend_name: str, get_local_rank: Callable[[], int]) -> None:
    """Makes `idist.auto_model` wrap models in DDP on `backend_name`, once Ignite is imported.

    `auto_model` does so only for three hard-coded backends, and otherwise leaves the ranks'
    models to diverge silently, so `backend_name` replaces MPI in that list. It also uses the local
    rank as the GPU index, which is out of range when ranks share a GPU.

    Only `auto_model`'s module sees the replacements; the rest of Ignite is unchanged.
    """

    def patch_module(module: ModuleType) -> None:
        _override_attributes(module, "idist_native", MPI=backend_name)
        if gpu_count := count_devices():
            _override_attributes(
                module, "idist", get_local_rank=lambda: get_local_rank() % gpu_count
            )

    call_after_import("ignite.distributed.auto", patch_module)


def _override_attributes(module: ModuleType, imported_name: str, **overrides: object) -> None:
    """Rebinds `imported_name` in `module` to a copy of the imported module, with `overrides`."""
    attributes = vars(getattr(module, imported_name)) | overrides
    setattr(module, imported_name, SimpleNamespace(**attributes))
