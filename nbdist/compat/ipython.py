"""Private names, patches and undocumented behaviour of IPython and ipykernel.

This module imports neither of them, because scripts that use no shell import it too.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

type JupyterMessage = dict[str, Any]

_SHUTDOWN_REQUEST_TIMEOUT_SECONDS = 1


def get_cell_numbers(shell: Any) -> dict[str, int]:
    """The execution count for each generated file name, by which tracebacks show `Cell In[n]`.

    IPython has no public API to read or extend it.
    """
    cell_numbers: dict[str, int] = shell.compile._filename_map
    return cell_numbers


def get_running_cell_number(shell: Any) -> int:
    """The `n` of the running cell's `In[n]`.

    IPython increments `execution_count` before it runs the cell, which it does not document.
    """
    execution_count: int = shell.execution_count
    return execution_count - 1


def get_running_kernel() -> Any:
    """This process's Jupyter kernel, or None in a script or a terminal shell.

    There is no API for it: only ipykernel's shell has the attribute `kernel`.
    """
    ipython = sys.modules.get("IPython")
    return ipython and getattr(ipython.get_ipython(), "kernel", None)


def wait_for_shutdown_request() -> bool:
    """Returns whether the SIGINT that has just arrived is part of a kernel's shutdown or restart.

    jupyter_client interrupts a kernel just before it sends the request, on which ipykernel's
    control thread sets `exit_now`. Nothing else distinguishes that signal from a user's interrupt.
    """
    if not (kernel := get_running_kernel()):
        return False
    deadline = time.monotonic() + _SHUTDOWN_REQUEST_TIMEOUT_SECONDS
    while not kernel.shell.exit_now and time.monotonic() < deadline:
        time.sleep(0.01)
    return bool(kernel.shell.exit_now)


def get_current_request(kernel: Any) -> JupyterMessage:
    """The shell request that `kernel` is handling, or an empty dict before the first one."""
    request: JupyterMessage = kernel.get_parent()
    return request


def allows_stdin(request: JupyterMessage) -> bool:
    """Whether the client accepts `input()`. Front ends do; nbclient and papermill do not."""
    return bool(request["content"].get("allow_stdin"))


def is_user_cell(request: JupyterMessage) -> bool:
    """False for code that a front end runs for itself, such as a variable inspector's query.

    IPython passes these flags to `pre_run_cell`, which is too late for an input transformer.
    """
    content = request.get("content", {})
    return bool(content.get("store_history", True)) and not content.get("silent")


def publish_output(
    kernel: Any, message_type: str, content: dict[str, Any], request: JupyterMessage
) -> None:
    """Sends an output to the cell of `request`, from any thread.

    `display` and `Kernel.send_response` take no parent header, so they cannot address a cell
    that has finished.
    """
    kernel.session.send(kernel.iopub_socket, message_type, content, request)


def patch_inspection(
    kernel: Any, inspect_code: Callable[[str, int, int], dict[str, Any] | None]
) -> None:
    """Answers Shift-Tab with `inspect_code(code, cursor, detail_level)`, unless that returns None.

    IPython's inspection hooks receive only the name under the cursor, but the cell's first line
    decides whether the name belongs to the ranks.
    """
    original_do_inspect = kernel.do_inspect

    def do_inspect(
        code: str, cursor_pos: int, detail_level: int = 0, *args: Any, **kwargs: Any
    ) -> Any:
        reply = inspect_code(code, cursor_pos, detail_level)
        return reply or original_do_inspect(code, cursor_pos, detail_level, *args, **kwargs)

    kernel.do_inspect = do_inspect


def patch_post_mortem(shell: Any, debug_elsewhere: Callable[[], bool]) -> None:
    """Makes `%debug` and `%pdb on` call `debug_elsewhere()`, and go on only if that returns False.

    Both call `shell.debugger`, for which IPython has no hook.
    """
    original_debugger = shell.debugger

    def open_debugger(force: bool = False) -> None:
        if (force or shell.call_pdb) and not debug_elsewhere():
            original_debugger(force)

    shell.debugger = open_debugger


def record_latest_error(error: BaseException) -> None:
    """Sets the variables that `%debug` and `%tb` read, which only `showtraceback` would set."""
    sys.last_exc = sys.last_value = error
    sys.last_type, sys.last_traceback = type(error), error.__traceback__
