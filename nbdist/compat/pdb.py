"""Private names and patches of `pdb`, and of IPython's debugger, which extends it."""

import builtins
import pdb
import sys
import traceback
from collections.abc import Callable
from typing import Any

from IPython.core import debugger


class RedirectedPdb(debugger.Pdb):
    """A debugger that reads with `read_line`, and leaves SIGINT to the handler that is installed.

    An exception from `read_line`, other than `EOFError`, is raised in the debugged code.
    """

    read_line: Callable[[str], str]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.nosigint = True
        self._loop_error: BaseException | None = None

    def interaction(self, frame: Any, tb_or_exc: Any) -> None:
        """IPython's method would discard a `KeyboardInterrupt`, and resume the debugged code."""
        super().interaction(frame, tb_or_exc)  # type: ignore[no-untyped-call]
        error, self._loop_error = self._loop_error, None
        if error:
            raise error.with_traceback(None)

    def _cmdloop(self) -> None:
        """Pdb's method prompts again after a `KeyboardInterrupt`.

        `input` is replaced, rather than `stdin`, since only it receives the prompt.
        """
        original_input, builtins.input = builtins.input, self.read_line  # type: ignore[assignment]
        try:
            self.cmdloop()
        except BaseException as error:
            self._loop_error = error
        finally:
            builtins.input = original_input


def set_default_debugger(shell: Any, debugger_class: type[RedirectedPdb]) -> None:
    """Makes `breakpoint()`, `pdb`'s functions and IPython use `debugger_class`.

    ipykernel replaces the same names in an ordinary kernel. If debugpy has been imported, its
    hook makes `breakpoint()` do nothing unless a graphical debugger is attached.
    """
    pdb.Pdb = debugger.Pdb = debugger_class  # type: ignore[misc]
    pdb.set_trace = debugger.set_trace  # type: ignore[assignment]
    sys.breakpointhook = sys.__breakpointhook__
    shell.InteractiveTB.debugger_cls = debugger_class


def detach_debuggers() -> None:
    """Stops tracing this thread, and drops the references that keep a debugger's frames alive."""
    sys.settrace(None)
    for frame, _ in traceback.walk_stack(sys._getframe()):
        frame.f_trace = None
    pdb.Pdb._last_pdb_instance = None  # type: ignore[attr-defined]


def drop_error_references(shell: Any) -> None:
    """IPython keeps the latest traceback and exception, for its own `%debug`."""
    shell.InteractiveTB.tb = shell.last_execution_result = None
