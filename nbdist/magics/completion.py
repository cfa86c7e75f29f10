"""Tab completion of the magics' arguments, and Tab and Shift-Tab with the ranks' variables."""

import re
from collections.abc import Callable
from typing import Any

from IPython.core.completer import CompletionContext, SimpleCompletion, context_matcher

from nbdist.cluster.current import current_cluster
from nbdist.compat.ipython import get_running_kernel, patch_inspection
from nbdist.engine import queries

from .detached import list_cluster_names
from .routing import CellRouter

_MAGIC_LINE_PATTERN = re.compile(r"\s*%%distributed.*\n?")
_NAME_ARGUMENT_PATTERN = re.compile(
    r"\s*%distributed\s+(?:attach|start\b.*\s--name)[\s=]+([\w.-]*)"
)
_SPACE_ARGUMENT_PATTERN = re.compile(r"\s*%%distributed\b.*\s--sweep[\s=]+(\w*)")


def register_completion(shell: Any, router: CellRouter) -> None:
    """Forwards completion and inspection requests to a rank, for cells that run on the ranks."""

    def query_rank(query: Callable[..., Any], cell: str, cursor: int, *args: Any) -> Any:
        """Returns None if the code at `cursor` is not the ranks', or no rank is idle."""
        body_start = _find_body_start(cell)
        is_in_magic_line = body_start and (cursor < body_start or cell[body_start - 1] != "\n")
        if is_in_magic_line or not router.is_for_ranks(cell):
            return None
        cluster = current_cluster()
        body, body_cursor = cell[body_start:], cursor - body_start
        return cluster and cluster.query_idle_rank(query, body, body_cursor, *args)

    @context_matcher(priority=1000, identifier="nbdist")  # type: ignore[untyped-decorator]
    def match_completions(context: CompletionContext) -> dict[str, Any]:
        cell = context.full_text
        preceding_lines = cell.split("\n")[: context.cursor_line]
        cursor = sum(len(line) + 1 for line in preceding_lines) + context.cursor_position
        matches = query_rank(queries.complete_code, cell, cursor) or []
        fragment = cell[_find_body_start(cell) + matches[0][0] : cursor] if matches else ""
        return {
            "completions": [SimpleCompletion(text, type=kind) for _, text, kind in matches],
            "matched_fragment": fragment,
            "suppress": True,  # hides the kernel's completions, if the rank has any
        }

    def inspect_code(cell: str, cursor: int, detail_level: int) -> Any:
        return query_rank(queries.inspect_code, cell, cursor, detail_level)

    def find_clusters(prefix: str) -> list[str]:
        return [name for name in list_cluster_names() if name.startswith(prefix.lower())]

    def find_spaces(prefix: str) -> list[str]:
        return [
            name
            for name, value in shell.user_ns.items()
            if isinstance(value, dict) and name not in shell.user_ns_hidden
            if name.startswith(prefix)
        ]

    shell.Completer.custom_matchers += [
        match_completions,
        _create_argument_matcher("cluster", _NAME_ARGUMENT_PATTERN, find_clusters),
        _create_argument_matcher("dict", _SPACE_ARGUMENT_PATTERN, find_spaces),
    ]
    if kernel := get_running_kernel():
        patch_inspection(kernel, inspect_code)


def _create_argument_matcher(
    kind: str, pattern: re.Pattern[str], find_names: Callable[[str], list[str]]
) -> Any:
    """Returns a matcher that completes group 1 of `pattern`, which is passed to `find_names`."""

    @context_matcher(priority=1000, identifier=f"nbdist.{kind}")  # type: ignore[untyped-decorator]
    def match_argument(context: CompletionContext) -> dict[str, Any]:
        if not (match := pattern.fullmatch(context.text_until_cursor)):
            return {"completions": []}
        completions = [SimpleCompletion(name, type=kind) for name in find_names(match[1])]
        return {"completions": completions, "matched_fragment": match[1], "suppress": True}

    return match_argument


def _find_body_start(cell: str) -> int:
    """Returns the index after the `%%distributed` line, or 0 if `cell` has none."""
    return magic_line.end() if (magic_line := _MAGIC_LINE_PATTERN.match(cell)) else 0
