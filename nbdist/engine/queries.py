"""The functions that a `QueryRequest` can call on an idle rank. Each takes its kernel first."""

from typing import Any

from IPython.core.completer import provisionalcompleter, rectify_completions


def complete_code(kernel: Any, code: str, cursor: int) -> list[tuple[int, str, str]]:
    """Returns the start index, text and type of each completion at index `cursor` of `code`."""
    with provisionalcompleter():
        completions = rectify_completions(code, kernel.shell.Completer.completions(code, cursor))
        return [(item.start, item.text, item.type or "") for item in completions]


def inspect_code(kernel: Any, code: str, cursor: int, detail_level: int) -> dict[str, Any]:
    """Returns the content of Jupyter's `inspect_reply`."""
    reply: dict[str, Any] = kernel.do_inspect(code, cursor, detail_level)
    return reply


def has_variable(kernel: Any, name: str) -> bool:
    return name in kernel.shell.user_ns
