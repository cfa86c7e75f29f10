"""Patches and private names of the IPython shell that runs cells on a rank."""

import linecache
import re
import sys
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any

from IPython.core.compilerop import CachingCompiler

from nbdist.system.method_hooks import wrap_attribute


def make_exit_raise(shell: Any) -> None:
    """Makes `exit()` raise `SystemExit` in the cell, where it would stop the engine."""
    shell.ask_exit = sys.exit
    warnings.filterwarnings("ignore", "To exit: use")


def name_cells_by_number(shell: Any, max_cached_cells: int) -> None:
    """Compiles cells as `<ipython-input-N-hash>`, where ipykernel uses temporary file names.

    It also bounds the cache of cell sources, which IPython never evicts. A cell that defines a
    function stays cached, since a later traceback may need its source.
    """
    compiler = shell.compile
    evictable_names: deque[str] = deque()

    def get_code_name(raw_code: str, transformed_code: str, number: int) -> str:
        name: str = CachingCompiler.get_code_name(compiler, raw_code, transformed_code, number)
        if not re.search(r"\b(def|lambda)\b", transformed_code) and name not in linecache.cache:
            evictable_names.append(name)
        if len(evictable_names) > max_cached_cells:
            linecache.cache.pop(oldest_name := evictable_names.popleft(), None)
            compiler._filename_map.pop(oldest_name, None)
        return name

    compiler.get_code_name = get_code_name


def clear_cell_history(shell: Any, execution_count: int) -> None:
    """Drops IPython's copies of inputs and outputs, which grow even with its history disabled."""
    history = shell.history_manager
    history.outputs.clear()
    history.exceptions.clear()
    for inputs in history.input_hist_raw, history.input_hist_parsed:
        del inputs[1:-3]
    for namespace in shell.user_ns, shell.user_ns_hidden:
        namespace.pop(f"_i{execution_count}", None)


def call_before_display(shell: Any, callback: Callable[[], None]) -> None:
    """Calls `callback` before a display, a `clear_output` or a cell's value is published.

    ipykernel's `register_hook` applies only to the thread that registers it.
    """

    def notify_and_call(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        callback()
        return original(*args, **kwargs)

    wrap_attribute(shell.display_pub, "publish", notify_and_call)
    wrap_attribute(shell.display_pub, "clear_output", notify_and_call)
    wrap_attribute(shell.displayhook, "finish_displayhook", notify_and_call)


def intercept_tracebacks(
    shell: Any, on_cell_error: Callable[[], None], on_other_error: Callable[[BaseException], None]
) -> None:
    """Replaces `showtraceback`. The public `set_custom_exc` misses `SystemExit` and repr errors.

    Args:
        shell: The shell to patch.
        on_cell_error: Called while the exception that ends the cell is being handled.
        on_other_error: Called with an exception after which the cell continues, such as that of a
            broken repr. Only then does IPython pass `exc_tuple`.
    """

    def show_traceback(exc_tuple: Any = None, **_: object) -> None:
        if exc_tuple:
            on_other_error(exc_tuple[1])
        else:
            on_cell_error()

    shell.showtraceback = show_traceback
