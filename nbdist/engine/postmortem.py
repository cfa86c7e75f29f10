"""Retains the frames of the rank's latest failure, for as long as cells only inspect variables.

The frames may reference large tensors, so they are released before any other cell starts.
"""

import ast
import builtins
import gc
import sys
from traceback import clear_frames, walk_tb
from types import TracebackType
from typing import Any

from nbdist.compat.pdb import drop_error_references
from nbdist.system import accelerator

from .debugger import RankDebugger

_INSPECTION_MAGICS = {"debug", "pinfo", "pinfo2", "psource", "pwd", "who", "who_ls", "whos"}
_INSPECTION_FUNCTIONS = {*dir(builtins), "display", "get_ipython", "pprint"} - {"eval", "exec"}


class RetainedFailure:
    """The traceback that post-mortem debugging opens."""

    def __init__(self) -> None:
        self.traceback: TracebackType | None = None

    def release_unless_inspecting(self, shell: Any, code: str) -> None:
        """Called before the cell `code` runs."""
        if not self.traceback:
            return
        failed_functions = {frame.f_code.co_name for frame, _ in walk_tb(self.traceback)}
        try:
            tree = ast.parse(shell.transform_cell(code))
        except SyntaxError:  # the cell will run nothing
            return
        if not is_inspection(tree, failed_functions):
            self.release_frames(shell)

    def release_frames(self, shell: Any) -> None:
        if self.traceback:
            clear_frames(self.traceback)  # an exception and its frames may form cycles
            self.traceback = None
            drop_error_references(shell)
            if "torch" in sys.modules and accelerator.is_initialized():
                gc.collect()  # frees closures' tensors, which a full GPU would not trigger

    def open_debugger(self) -> bool:
        """Returns True when the user quits, or False at once if no failure is retained."""
        if not self.traceback:
            return False
        debugger = RankDebugger()
        debugger.reset()
        debugger.botframe = self.traceback.tb_frame
        debugger.interaction(None, self.traceback)
        return True


def is_inspection(tree: ast.AST, failed_functions: set[str]) -> bool:
    """Whether a cell calls only builtins and methods, and assigns no result of a method.

    A method named in `failed_functions`, as in `trainer.fit()`, runs the failed code again.
    A cell that names nothing, such as `pass`, inspects nothing.
    """
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Attribute(attr="run_line_magic" | "run_cell_magic"), [name, *_]):
                is_allowed = getattr(name, "value", None) in _INSPECTION_MAGICS
            case ast.Call(ast.Attribute(attr=name)):
                is_allowed = name not in failed_functions
            case ast.Call():
                is_allowed = _is_builtin_call(node)
            case ast.Assign() | ast.AnnAssign() | ast.AugAssign():
                calls = (child for child in ast.walk(node) if isinstance(child, ast.Call))
                is_allowed = all(map(_is_builtin_call, calls))
            case _:  # `del` is how users free memory
                is_allowed = not isinstance(node, ast.Delete)
        if not is_allowed:
            return False
    return any(isinstance(node, ast.Name | ast.alias) for node in ast.walk(tree))


def _is_builtin_call(call: ast.Call) -> bool:
    return isinstance(call.func, ast.Name) and call.func.id in _INSPECTION_FUNCTIONS


retained_failure = RetainedFailure()
