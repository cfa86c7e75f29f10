"""Compiles a sweep's cell once. IPython's `run_cell` would take milliseconds for each trial."""

import ast
import functools
import inspect
from types import CodeType
from typing import Any


@functools.lru_cache(maxsize=1)
def compile_cell(shell: Any, text: str, cell_number: int | None, result_name: str) -> CodeType:
    """The code assigns the last expression to `result_name`, unless a semicolon follows that."""
    source = shell.transform_cell(text)
    file_name = shell.compile.cache(source, cell_number or 0, raw_code=text)
    tree = shell.compile.ast_parse(source, filename=file_name)
    match tree.body:
        case [*_, ast.Expr() as last] if not shell.displayhook.semicolon_at_end_of_expression(text):
            assignment = ast.Assign([ast.Name(result_name, ast.Store())], last.value)
            tree.body[-1] = ast.fix_missing_locations(ast.copy_location(assignment, last))
    code: CodeType = compile(tree, file_name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    return code


def is_asynchronous(code: Any) -> bool:
    """`code` is a compiled cell or a callable."""
    if inspect.iscode(code):
        return bool(code.co_flags & inspect.CO_COROUTINE)
    return inspect.iscoroutinefunction(code)
