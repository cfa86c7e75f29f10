"""Runs a notebook's cells in this process, as a kernel would, with their output in the terminal."""

import json
import os
import re
import signal
import sys
from pathlib import Path
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import nbdist
from nbdist.cluster.current import current_cluster, start_overrides
from nbdist.supervisor.launchers.hostfile import parse_hosts

_CLUSTER_USE_PATTERN = re.compile(r"%distributed\b|load_ext\s+nbdist|\b(C|attach_c)luster\(")


class _NotebookShell(InteractiveShell):
    def enable_gui(self, gui: str | None = None) -> None:
        """`%matplotlib` calls it, and there is no event loop to start."""

    def ask_exit(self) -> None:
        sys.exit()


def run_notebook(command: list[str], options: dict[str, Any]) -> int:
    """Runs the cells until one fails, and returns the exit status. The file is only read.

    Args:
        command: The notebook's path, and the rest of `sys.argv`.
        options: Arguments of `Cluster`, which override those of the notebook's `start` line.
    """
    path = Path(command[0]).absolute()
    cells = _read_code_cells(path)
    start_overrides.update(_resolve_paths(options))
    os.chdir(path.parent)
    sys.argv = [path.name, *command[1:]]
    sys.path[:] = [str(path.parent), *sys.path[not sys.flags.safe_path :]]
    os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")
    config = Config({"HistoryManager": {"enabled": False}})
    shell: Any = _NotebookShell.instance(
        config=config, colors="neutral" if os.isatty(1) else "nocolor"
    )
    nbdist.load_ipython_extension(shell)  # or the notebook's `%load_ext` would print a notice
    if not any(_CLUSTER_USE_PATTERN.search(source) for source, _ in cells):
        shell.run_line_magic("distributed", "auto on")
    for source, tags in cells:
        result = shell.run_cell(source, store_history=True)
        error = result.error_before_exec or result.error_in_exec
        if isinstance(error, KeyboardInterrupt):
            return 128 + signal.SIGINT
        if isinstance(error, SystemExit):
            raise error
        if error and "raises-exception" not in tags:
            return 1
    if cluster := current_cluster():
        cluster.wait()
    return 0


def _read_code_cells(path: Path) -> list[tuple[str, list[str]]]:
    """Returns the source and the tags of each cell to run."""
    try:
        cells = [
            ("".join(cell["source"]), cell.get("metadata", {}).get("tags", []))
            for cell in json.loads(path.read_bytes())["cells"]
            if cell["cell_type"] == "code"
        ]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ValueError(f"cannot read {path} as a notebook of format 4: {error!r}") from None
    return [(source, tags) for source, tags in cells if "skip-execution" not in tags]


def _resolve_paths(options: dict[str, Any]) -> dict[str, Any]:
    """Resolves `hosts` and `mpiexec`, before the working directory changes to the notebook's."""
    resolved = dict(options)
    if "hosts" in options:
        resolved["hosts"] = parse_hosts(options["hosts"])
    if os.sep in options.get("mpiexec", ""):
        resolved["mpiexec"] = Path(options["mpiexec"]).expanduser().absolute()
    return resolved
