"""Suggests `push` or `pull` after a NameError, if the other side defines the variable."""

import re
import sys
from collections.abc import Mapping
from typing import Any

from IPython.core.interactiveshell import ExecutionResult

from nbdist.cluster.current import current_cluster
from nbdist.engine import queries
from nbdist.errors import CellError

_UNDEFINED_NAME_PATTERN = re.compile(r"name '(\w+)' is not defined")


def add_push_hints(error: CellError, kernel_namespace: Mapping[str, Any]) -> None:
    """Adds a hint to `error` for each name that a rank lacks and `kernel_namespace` has."""
    matches = (
        _UNDEFINED_NAME_PATTERN.match(failure.message)
        for failure in error.failures.values()
        if failure.name == "NameError"
    )
    for name in sorted({match[1] for match in matches if match}):
        if name in kernel_namespace:
            error.add_hint(
                f"The kernel has {name!r}. `%distributed push {name}` copies it to the ranks."
            )


def print_pull_hint(result: ExecutionResult | None) -> None:
    """A `post_run_cell` callback, for a cell that lacks a name which the ranks have."""
    error = result.error_in_exec if result else None
    match = isinstance(error, NameError) and _UNDEFINED_NAME_PATTERN.match(str(error))
    if not match or not (cluster := current_cluster()):
        return
    name = match[1]
    if cluster.query_idle_rank(queries.has_variable, name):
        hint = f"The ranks have {name!r}. `%distributed pull {name} --rank 0` copies it here."
        print(hint, file=sys.stderr)
