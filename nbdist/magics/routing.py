"""Decides which cells run on the ranks: `%distributed auto` and `%%local`."""

import re
from typing import Any

from nbdist.compat.ipython import get_current_request, get_running_kernel, is_user_cell

_LOCAL_MAGIC_PATTERN = re.compile(r"\s*%%local[ \t]*(#.*)?\r?(\n|\Z)")
_DISTRIBUTED_MAGIC_PATTERN = re.compile(r"\s*%%distributed\b")
# Code that works only in the kernel: nbdist's magics, loading the extension, exiting, and
# post-mortem debugging, which finds the failed rank.
_KERNEL_ONLY_PATTERN = re.compile(
    r"^[ \t]*(%%?distributed|%(re)?load_ext[ \t]+nbdist)\b|\A\s*(exit|quit)(\(\))?\s*\Z"
    r"|\A\s*%(debug|pdb([ \t]+\w+)?)\s*\Z",
    re.MULTILINE,
)


class CellRouter:
    """An input transformer that removes `%%local`, and in auto mode adds `%%distributed`."""

    # IPython skips such a transformer when a terminal checks whether a cell is complete.
    has_side_effects = True

    def __init__(self, shell: Any) -> None:
        self.is_auto_enabled = False
        # A magic such as %%time transforms its body again, while the cell is running. Only the
        # outermost transformation may reroute the cell.
        self._running_cell_depth = 0
        shell.events.register("pre_run_cell", self._on_cell_started)
        shell.events.register("post_run_cell", self._on_cell_finished)
        shell.input_transformers_cleanup.append(self)

    def __call__(self, lines: list[str]) -> list[str]:
        cell = "".join(lines)
        if local_magic := _LOCAL_MAGIC_PATTERN.match(cell):
            body = preserve_line_numbers(cell[local_magic.end() :], "%%local")
            return body.splitlines(keepends=True)
        if self._is_auto_routed(cell) and not self._running_cell_depth and _is_user_input():
            return [f"get_ipython().run_cell_magic('distributed', '--implied', {cell!r})\n"]
        return lines

    def is_for_ranks(self, cell: str) -> bool:
        return bool(_DISTRIBUTED_MAGIC_PATTERN.match(cell)) or self._is_auto_routed(cell)

    def _is_auto_routed(self, cell: str) -> bool:
        is_exempt = (
            _LOCAL_MAGIC_PATTERN.match(cell)
            or _DISTRIBUTED_MAGIC_PATTERN.match(cell)
            or _KERNEL_ONLY_PATTERN.search(cell)
        )
        return self.is_auto_enabled and bool(cell.strip()) and not is_exempt

    def _on_cell_started(self, _info: object) -> None:
        self._running_cell_depth += 1

    def _on_cell_finished(self, _result: object) -> None:
        self._running_cell_depth = max(0, self._running_cell_depth - 1)


def preserve_line_numbers(body: str, magic: str) -> str:
    """Prepends a comment for the removed `magic` line, so that tracebacks match the cell.

    A `body` that starts with a cell magic or is indented is returned unchanged, because IPython
    recognises both only on the first line.
    """
    return body if body.lstrip("\r\n").startswith(("%%", " ", "\t")) else f"# {magic}\n{body}"


def _is_user_input() -> bool:
    kernel = get_running_kernel()
    return not kernel or is_user_cell(get_current_request(kernel))
