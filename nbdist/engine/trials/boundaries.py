"""Decides where a snapshot ends: at libraries' code, and at objects that own a system resource."""

import sys
from types import ModuleType
from typing import Any

from nbdist.serialization.receiver import COPY_MARKER

from ..user_modules import is_library_module

_RESOURCE_TYPES = (
    *("_io.", "_thread.", "_queue.", "_socket.", "_asyncio.", "threading.", "queue.", "mmap."),
    *("asyncio.", "concurrent.", "subprocess.", "sqlite3.", "zmq."),
    *(f"multiprocessing.{name}." for name in ("process", "queues", "synchronize", "connection")),
    *("multiprocessing.pool.", "multiprocessing.managers."),
)
"""Prefixes of qualified class names. Restoring their owner would contradict a thread or a file."""
_OPAQUE_TYPES = (
    *_RESOURCE_TYPES,
    # These are immutable, except for caches.
    *("builtins.code", "builtins.frame", "builtins.traceback", "builtins.lazy_import", "typing._"),
    *("numpy.generic", "numpy.dtype", "numpy.ufunc", "pathlib.", "enum.", "fractions.", "uuid."),
    # These belong to the process, and not to a variable.
    *("weakref.", "_weakrefset.", "_abc.", "os._Environ", "logging.", "tqdm.", "comet_ml."),
    *("IPython.", "ipykernel.", "ipywidgets.", "mpi4py.", "pandas.Index", "torch._ops."),
    *("torch._dynamo.eval_frame._TorchDynamoContext", "torch._dynamo.convert_frame."),
    *(f"nbdist.{name}." for name in ("collectives", "core", "tracking", "comet", "lightning")),
    *(f"nbdist.torch.{name}." for name in ("optim", "algorithms", "backend")),
)


def is_opaque_type(cls: type) -> bool:
    return has_base(cls, _OPAQUE_TYPES)


def is_resource_type(cls: type) -> bool:
    return has_base(cls, _RESOURCE_TYPES)


def has_base(cls: type, prefixes: tuple[str, ...]) -> bool:
    """Compares qualified names, so that no package has to be imported."""
    return any(f"{b.__module__}.{b.__qualname__}".startswith(prefixes) for b in cls.__mro__)


def is_user_class(cls: type) -> bool:
    module = sys.modules.get(cls.__module__)
    return module is None or is_user_namespace(get_module_namespace(module))


def is_user_namespace(namespace: dict[str, Any]) -> bool:
    """Whether these are the globals of the notebook, or of a module that is not installed."""
    name, path = str(namespace.get("__name__")), namespace.get("__file__")
    if name == "__main__" or COPY_MARKER in namespace:
        return True
    return isinstance(path, str) and not is_library_module(name, path)


def get_module_namespace(module: ModuleType) -> dict[str, Any]:
    """An ordinary attribute access would execute a module of `LazyLoader`."""
    namespace: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return namespace
