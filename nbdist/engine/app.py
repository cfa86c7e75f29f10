"""Starts ipyparallel's engine in a rank's process, with an `Agent` that handles its messages."""

import atexit
import faulthandler
import gc
import io
import os
import signal
import sys
from collections.abc import Mapping
from typing import Any

from IPython.core import page

import nbdist
from nbdist.compat.checkpoint_writers import protect_checkpoint_writers
from nbdist.compat.ipyparallel_engine import EmbeddedEngine
from nbdist.compat.ipython_rank_shell import make_exit_raise, name_cells_by_number
from nbdist.compat.multiprocessing import set_socket_directory
from nbdist.compat.torch_data_loader import recover_persistent_workers
from nbdist.compat.torch_save import patch_save
from nbdist.compat.tqdm import replace_widget_bars_with_text
from nbdist.protocol.jobs import get_engine_name
from nbdist.serialization import Endpoint
from nbdist.serialization.checkpoints import create_pickler_class
from nbdist.serialization.workers import enable_workers

from .agent import Agent
from .files import ENGINE_FILE, RankFiles

_MAX_CACHED_CELLS = 500


def serve(files: RankFiles, outputs: Mapping[str, io.FileIO], endpoint: Endpoint) -> None:
    """Handles the supervisor's messages until an `ExitRequest` arrives.

    Args:
        files: The rank's files.
        outputs: The result of `output.open_outputs`.
        endpoint: Where the rank serves payloads that are too large for a message.
    """
    directory = files.directory
    atexit.register(_collect_garbage_once)  # before IPython's handler, so that it runs after that
    engine = EmbeddedEngine.instance(
        ident=get_engine_name(files.rank),
        url_file=str(directory / ENGINE_FILE),
        log_level="WARN",
        timeout=60,
        enable_nanny=False,  # the rank monitor and the agent do its work, without a TCP port
    )
    original_path = sys.path.copy()
    engine.initialize(
        [
            f"--ipython-dir={directory}",
            f"--profile-dir={directory}",
            "--HistoryManager.enabled=False",
        ]
    )
    sys.path[:] = original_path
    stack_fd = os.open(files.stack, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.enable(stack_fd, all_threads=False)
    faulthandler.register(signal.SIGUSR2, stack_fd, all_threads=False)
    set_socket_directory(directory)
    enable_workers()
    patch_save(create_pickler_class)
    protect_checkpoint_writers()
    recover_persistent_workers()

    def set_up_kernel(kernel: Any) -> None:
        _configure_shell(kernel.shell)
        Agent(kernel, outputs, endpoint, engine.loop.stop).register_handlers()

    engine.serve(set_up_kernel)


class _DisabledStdin(io.TextIOWrapper):
    """A standard input on which `input()` raises an error that explains the alternative."""

    def __init__(self) -> None:
        super().__init__(open(0, "rb", closefd=False))  # noqa: SIM115

    def readline(self, _size: int = -1, /) -> str:  # type: ignore[override]
        raise EOFError(
            "a rank has no keyboard. Call input() in an ordinary cell and push the value. "
            "To inspect a failure, use `%debug`."
        )


def _configure_shell(shell: Any) -> None:
    shell.push({"nbdist": nbdist}, interactive=False)
    shell.set_hook("show_in_pager", page.as_hook(page.display_page), 0)  # for `name?`
    shell.Completer.use_jedi = False  # live objects suffice, and Jedi would take seconds
    sys.stdin = _DisabledStdin()
    make_exit_raise(shell)
    name_cells_by_number(shell, _MAX_CACHED_CELLS)
    replace_widget_bars_with_text()  # a rank's widgets have no connection to the browser


def _collect_garbage_once() -> None:
    """Closes the user's files. Python's repeated collections at exit are slow with torch loaded."""
    gc.collect()
    gc.freeze()
