"""Pickles a code object with its cell's source and number, so that tracebacks can show both."""

import linecache
import sys
from types import CodeType
from typing import Any

from nbdist.compat.ipython import get_cell_numbers


def reduce_code(code: CodeType, base_reduction: tuple[Any, Any]) -> tuple[Any, ...]:
    """Extends cloudpickle's `base_reduction` of `code`, which omits even the file name."""
    file_name = code.co_filename
    cell_number = _get_current_cell_numbers().get(file_name)
    linecache_entry = None if cell_number is None else linecache.cache.get(file_name)
    return _rebuild_code, (base_reduction, file_name, cell_number, linecache_entry)


def _rebuild_code(
    base_reduction: tuple[Any, Any], file_name: str, cell_number: int | None, linecache_entry: Any
) -> Any:
    if linecache_entry and cell_number is not None:
        linecache.cache[file_name] = linecache_entry
        _get_current_cell_numbers()[file_name] = cell_number
    create_code, arguments = base_reduction
    return create_code(*arguments).replace(co_filename=file_name)


def _get_current_cell_numbers() -> dict[str, int]:
    """Empty outside IPython, which this does not import."""
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    return get_cell_numbers(shell) if shell else {}
