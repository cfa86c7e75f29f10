"""`nbdist export`, which writes runs as one interactive page."""

import math
from argparse import Namespace
from pathlib import Path
from typing import Any

from nbdist.errors import NbdistError
lazy from nbdist.display.charts.dashboard.page import render_page
lazy from nbdist.sweeps.manifests import find_sweep_runs
lazy from nbdist.tracking import find_run
lazy from nbdist.tracking.run import Run

_DEFAULT_FILE_NAME = "runs.html"


def add_commands(subparsers: Any) -> None:
    parser = subparsers.add_parser("export", help="write runs as one page that needs no server")
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="a name, id or number of `runs`, or a sweep's name"
    )
    parser.add_argument(
        "-o", "--output", default=_DEFAULT_FILE_NAME, metavar="FILE", help="default: %(default)s"
    )
    parser.add_argument("--group", action="store_true", help="open with means over seeds")
    parser.add_argument(
        "--max-size", type=float, default=50, metavar="MB", help="default: %(default)s"
    )
    parser.set_defaults(handler=_export_runs)


def _export_runs(options: Namespace) -> int:
    if not 0 < options.max_size < math.inf:
        raise ValueError(f"--max-size must be a positive number, got {options.max_size:g}")
    runs = list({run.id: run for text in options.runs for run in _find_runs(text)}.values())
    page = render_page(runs, int(options.max_size * 1e6), options.group)
    path = Path(options.output).expanduser()
    if options.output.endswith("/") or path.is_dir():
        path /= _DEFAULT_FILE_NAME
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(page.html)
    except OSError as error:
        raise NbdistError(f"cannot write {path}: {error.strerror}. Choose another -o.") from None
    print(f"Wrote {path} ({len(page.html) / 1e6:.1f} MB). {page.note}".strip())
    return 0


def _find_runs(text: str) -> list[Run]:
    """A run takes precedence over a sweep of the same name."""
    try:
        return [find_run(text)]
    except NbdistError:
        if runs := find_sweep_runs(text):
            return runs
        raise
