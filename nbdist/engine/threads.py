"""Classifies a rank's threads by whether they can still make a collective call."""

import sys
import sysconfig
import threading
from collections.abc import Collection
from types import FrameType, FunctionType, ModuleType

from .tracebacks import is_internal_frame

type Stack = list[FrameType]
"""A thread's frames, innermost first."""

_LIBRARY_PATH_PREFIXES = (*map(sysconfig.get_path, ["stdlib", "purelib", "platlib"]), "<frozen")
_COLLECTIVE_MODULES = ("nbdist.", "horovod.", "torch.distributed.")
# Their threads are long-lived, and call neither a collective nor the user's code.
_PASSIVE_MODULES = (
    *("comet_ml.", "ipyparallel.", "jupyter_client.", "tornado.", "traitlets.", "zmq."),
    *("torch.utils.data.", "tqdm."),
)


def is_user_thread(thread: threading.Thread, stack: Stack) -> bool:
    return isinstance(thread, threading.Timer) or any(map(_is_user_frame, stack))


def is_package_thread(stack: Stack) -> bool:
    """Whether it runs an installed package's code, which might call anything."""
    return any(map(_is_package_frame, stack))


def is_collective_package_thread(stack: Stack) -> bool:
    """Whether it runs a package's module that imports collectives, and is not waiting for work."""
    if _is_in_untimed_call(stack[0], threading.Condition.wait):
        return False
    return any(_imports_collectives(frame) for frame in stack if _is_package_frame(frame))


def is_joining(
    thread: threading.Thread, stack: Stack, targets: Collection[threading.Thread]
) -> bool:
    """Whether `thread` waits, without a timeout, for one of the threads `targets` to end."""
    if _is_in_untimed_call(stack[0], threading.Thread.join):
        return stack[0].f_locals.get("self") in targets
    # After a script's last line, its main thread joins all threads that are not daemons.
    is_exiting = not thread.is_alive() and stack[-1].f_globals is vars(threading)
    return is_exiting and any(t is not thread and not t.daemon for t in targets)


def _is_in_untimed_call(frame: FrameType, method: object) -> bool:
    is_in_method = isinstance(method, FunctionType) and frame.f_code is method.__code__
    return is_in_method and frame.f_locals.get("timeout") is None


def _is_user_frame(frame: FrameType) -> bool:
    is_library = frame.f_code.co_filename.startswith(_LIBRARY_PATH_PREFIXES)
    return not (is_library or is_internal_frame(frame))


def _is_package_frame(frame: FrameType) -> bool:
    name = f"{frame.f_globals.get('__name__')}."
    is_standard = name.partition(".")[0] in sys.stdlib_module_names
    return not (is_standard or is_internal_frame(frame) or name.startswith(_PASSIVE_MODULES))


def _imports_collectives(frame: FrameType) -> bool:
    # Exact types, since `isinstance` or an attribute could trigger a proxy's lazy import.
    values = list(frame.f_globals.values())
    names = [
        *frame.f_code.co_names,  # for an import inside the function
        *(vars(value).get("__name__") for value in values if type(value) is ModuleType),
        *(value.__module__ for value in values if type(value) is FunctionType),
    ]
    return any(f"{name}.".startswith(_COLLECTIVE_MODULES) for name in names)
