"""Finds a parameter of a sweep that its cell can never read, such as a misspelt one."""

import builtins
import gc
import re
from collections.abc import Sequence
from types import FunctionType
from typing import Any

from nbdist.system.suggestions import format_suggestion

from ..tasks import RESULT_KEY, Objects
from ..used_names import find_cell_inputs, find_global_reads

_INDIRECT_READ_PATTERN = re.compile(r"\b(globals|locals|vars)\(\)|\.params\b")


def describe_unread_parameter(shell: Any, text: str, names: Sequence[str]) -> Objects:
    """A task that follows `load_code`. Its result is an error message, or "" if there is none."""
    try:
        inputs = find_cell_inputs(source := shell.transform_cell(text))
    except SyntaxError:  # which the trials report
        return {RESULT_KEY: ""}
    unread_names = [name for name in names if name not in inputs]
    if unread_names:
        function_reads = _find_function_reads(shell.user_ns)
        unread_names = [name for name in unread_names if name not in function_reads]
    if not unread_names or _INDIRECT_READ_PATTERN.search(source):
        return {RESULT_KEY: ""}
    name = unread_names[0]
    suggestion = format_suggestion(name, inputs.difference(names, vars(builtins)))
    return {
        RESULT_KEY: f"the space has the parameter {name!r}, which the cell never reads, or assigns "
        f"before it reads it. Use that variable, or remove it from the space.{suggestion}"
    }


def _find_function_reads(namespace: Objects) -> set[str]:
    """Of every function in `namespace`, since the cell may reach one through any object."""
    return {
        name
        for value in gc.get_objects()
        if type(value) is FunctionType and value.__globals__ is namespace
        for name in find_global_reads(value.__code__)
    }
