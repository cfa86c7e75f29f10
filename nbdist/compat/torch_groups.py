"""Patches and private names for torch's own process groups. Importing this does not import torch.

torch has no hook for the creation of a group, and no public way to reconnect one.
"""

import inspect
import linecache
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from types import FrameType, ModuleType
from typing import Any

lazy import torch.distributed as dist

from nbdist.system.environment import override_variables
from nbdist.system.import_hook import call_after_import
from nbdist.system.method_hooks import wrap_attribute

from .torch_world import C10D_MODULE

type Interceptor = Callable[[Callable[..., Any], dict[str, Any]], Any]
"""Gets torch's function and all of its arguments by name, and returns the call's result."""

CALL_HOOK_ID = int.from_bytes(b"nbdist")
DEVICE_LIBRARY_TIMEOUT = timedelta(days=3650)
"""Never reached. At its timeout a library's watchdog ends the process, or corrupts the result."""
_WATCHDOG_VARIABLES = (
    "TORCH_NCCL_ASYNC_ERROR_HANDLING",
    "TORCH_NCCL_BLOCKING_WAIT",
    "TORCH_NCCL_DUMP_ON_TIMEOUT",
    "TORCH_NCCL_ENABLE_MONITORING",
    "TORCH_NCCL_PROPAGATE_ERROR",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS",
)


def disable_watchdog() -> AbstractContextManager[None]:
    """For groups created in the block. On an error NCCL's watchdog would end the process."""
    return override_variables(dict.fromkeys(_WATCHDOG_VARIABLES, "0"))


def create_private_group(store: Any, rank: int, size: int, device: Any) -> Any:
    """A collective that creates a group on the default backend of `device`.

    `new_group` needs a default group, all of its ranks, and a registry that users may destroy.
    """
    c10d: Any = dist.distributed_c10d
    name, group = dist.get_default_backend_for_device(device), c10d.ProcessGroup(store, rank, size)
    if device.index is not None:
        group.bound_device_id = device  # or NCCL takes the device whose index is LOCAL_RANK
    options = c10d._DistributedBackendOptions()
    options.store, options.process_group, options.timeout = store, group, DEVICE_LIBRARY_TIMEOUT
    options.group_rank, options.group_size = rank, size
    c10d.Backend._ensure_backend_registered(name)
    plugin = c10d.Backend._plugins[name.upper()]
    arguments = (options, None) if plugin.extended_api else (store, rank, size, options.timeout)
    backend_type = c10d.Backend.backend_type_map[name]
    group._register_backend(device, backend_type, plugin.creator_fn(*arguments))
    group._set_default_backend(backend_type)
    return group


def intercept_group_creation(initialize: Interceptor, create_group: Interceptor) -> None:
    """Intercepts `init_process_group` and `_new_process_group_helper`, which creates each group.

    The patches are applied before any other module can import those names.
    """

    def patch_functions(c10d: ModuleType) -> None:
        _intercept_function(c10d, "init_process_group", initialize)
        _intercept_function(c10d, "_new_process_group_helper", create_group)

    call_after_import(C10D_MODULE, patch_functions)


def replace_group_splitting(should_replace: Callable[[Any], bool]) -> None:
    """Creates new groups in place of splits of a parent for which `should_replace` is true.

    A split, as for a device mesh on NCCL, bypasses `intercept_group_creation`, and needs a parent
    that has not been aborted.
    """

    def get_split_source(original: Callable[..., Any], parent: Any, *args: Any) -> Any:
        return None if should_replace(parent) else original(parent, *args)

    def split_group(original: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        parent: Any = arguments["parent_pg"] or dist.group.WORLD
        if not (should_replace(parent) and arguments["split_ranks"]):
            return original(**arguments)
        ranks = dist.get_process_group_ranks(parent)
        for indices in arguments["split_ranks"]:
            if parent.rank() in indices:
                return dist.new_group(
                    [ranks[index] for index in indices],
                    backend=arguments["backend"] or dist.get_backend(parent),
                    use_local_synchronization=True,
                    sort_ranks=False,
                    **{name: arguments[name] for name in ("timeout", "pg_options", "group_desc")},
                )
        return dist.GroupMember.NON_GROUP_MEMBER

    def patch_functions(c10d: ModuleType) -> None:
        wrap_attribute(c10d, "_get_split_source", get_split_source)
        _intercept_function(c10d, "split_group", split_group)

    call_after_import(C10D_MODULE, patch_functions)


def _intercept_function(module: ModuleType, name: str, interceptor: Interceptor) -> None:
    def call_interceptor(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(original).bind(*args, **kwargs)
        bound.apply_defaults()
        return interceptor(original, bound.arguments)

    wrap_attribute(module, name, call_interceptor)


def wrap_any_source_receives(wrap_work: Callable[[Any, Any], Any]) -> None:
    """Makes a receive without `src` return `wrap_work(process_group, work)`. A hook cannot."""

    def patch_method(c10d: ModuleType) -> None:
        original = c10d.ProcessGroup.recv_anysource

        def receive_from_any(process_group: Any, *args: Any, **kwargs: Any) -> Any:
            return wrap_work(process_group, original(process_group, *args, **kwargs))

        c10d.ProcessGroup.recv_anysource = receive_from_any

    call_after_import(C10D_MODULE, patch_method)


def list_backend_names(backend: str) -> set[str]:
    """Resolves a value such as "cpu:gloo,cuda:nccl", or the default, to its backends' names."""
    config = dist.distributed_c10d.BackendConfig(dist.Backend(backend))
    return set(config.get_device_backend_map().values())


def reserve_group_name(name: str) -> None:
    """Advances the counter by which torch names groups past `name`, unless that is a hash."""
    if name.isdigit():
        world = dist.distributed_c10d._world
        world.group_count = max(world.group_count, int(name) + 1)


def register_call_hooks(
    process_group: Any, before_call: Callable[[Any], None], after_call: Callable[[Any], None]
) -> None:
    """The hooks also see calls from C++, such as DDP's. An exception in one fails the call."""
    process_group.register_pre_hook(CALL_HOOK_ID, before_call)
    process_group.register_post_hook(CALL_HOOK_ID, after_call)


def list_backends(process_group: Any) -> list[Any]:
    """Returns the distinct Gloo and NCCL objects of `process_group`, ordered by name."""
    backends = map(process_group._get_backend, process_group._device_types)
    return [backend for _, backend in sorted({b.name(): b for b in backends}.items())]


def reconnect_backend(backend: Any, generation: int, handles: Sequence[str]) -> None:
    """A collective that replaces the connections in place, by torch's experimental `reconfigure`.

    `generation` must be new, and `handles` holds each rank's `get_reconfigure_handle()`.
    """
    options = dist.distributed_c10d.ReconfigureOptions()  # type: ignore[attr-defined]
    options.uuid, options.handles = generation, list(handles)
    backend.reconfigure(options).wait()


def is_connection_error(error: BaseException) -> bool:
    """Whether a lost connection caused `error`. Gloo raises a plain `RuntimeError` for that."""
    if isinstance(error, dist.DistBackendError):
        return True
    message = str(error) if type(error) is RuntimeError else ""
    is_from_callback = "DistBackendError" in message  # as from a DDP hook's future
    return is_from_callback or ("gloo/transport" in message and "Timed out" not in message)


def is_waiting_for_work(frame: FrameType) -> bool:
    """Whether a thread's innermost `frame` is the wait that ends a blocking call."""
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
    is_in_c10d = frame.f_globals.get("__name__") == C10D_MODULE
    return is_in_c10d and line.rstrip().endswith(".wait()")
