"""The write of a checkpoint that continues after `save_checkpoint` has returned."""

import atexit
import os
import sys
import threading
from collections.abc import Callable

from nbdist.errors import NbdistError

from . import exit_status

_thread: threading.Thread | None = None
_errors: list[str] = []


def start_write(write: Callable[[], object], subject: str) -> None:
    """Runs `write` on a thread that the process's exit waits for. `subject` names it in errors."""
    global _thread

    def run_write() -> None:
        try:
            write()
        except Exception as error:
            _errors.append(
                f"{subject} could not be written ({error}). Earlier checkpoints are intact. Free "
                "disk space, or set NBDIST_HOME to another directory and start a new run."
            )
            # At once, since the process may be killed before the error can be raised.
            print(f"nbdist: {_errors[-1]}", file=sys.stderr)

    _thread = threading.Thread(target=run_write, name="nbdist checkpoint", daemon=False)
    _thread.start()


def finish_write() -> None:
    """Waits for the write, if any. If it has failed, raises `NbdistError`, once."""
    if _thread:
        _thread.join()
    if _errors:
        raise NbdistError(_errors.pop())


@atexit.register
def _fail_exit_after_error() -> None:
    if _errors:
        exit_status.failed_at_exit = True


os.register_at_fork(after_in_child=_errors.clear)
