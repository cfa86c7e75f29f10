"""`nbdist run`, which launches a script or a notebook with the options of `%distributed start`."""

import argparse
from pathlib import Path
from typing import Any

from .start_options import DETACHMENT_OPTIONS, add_start_options
lazy from .notebook import run_notebook
lazy from .script import launch_script, run_script_as_job


def add_commands(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run a script or a notebook on several ranks",
        usage="%(prog)s [OPTIONS] FILE [ARGS]",
        allow_abbrev=False,
    )
    add_start_options(parser, hosts_token_count=1)
    parser.add_argument(
        "--max-restarts",
        type=int,
        default=0,
        metavar="N",
        help="run a script again after a rank's death",
    )
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        metavar="FILE [ARGS]",
        help="a script or an .ipynb file, and then its own arguments",
    )
    parser.set_defaults(handler=_run_file)


def _run_file(namespace: argparse.Namespace) -> int:
    options = {name: value for name, value in vars(namespace).items() if value is not None}
    del options["handler"]
    command, max_restarts = options.pop("command"), options.pop("max_restarts")
    command = command[command[:1] == ["--"] :]
    if not command:
        raise ValueError("name a script or a notebook, as in `nbdist run -n 4 train.py`")
    path = Path(command[0])
    if not path.exists():
        raise ValueError(
            f"there is no file {command[0]!r}; usage: nbdist run [OPTIONS] FILE [ARGS]"
        )
    if path.suffix.lower() == ".ipynb":
        if max_restarts:
            raise ValueError("in a notebook, put --max-restarts on the cell's %%distributed line")
        return run_notebook(command, options)
    if max_restarts or options.keys() & DETACHMENT_OPTIONS:
        return run_script_as_job(command, options, max_restarts)
    return launch_script(command, options)
