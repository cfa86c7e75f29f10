"""The `nbdist` command.

Each module of `_COMMAND_MODULES` has `add_commands(subparsers)`, which gives each of its
subcommands a default `handler`: a function from the parsed options to the exit status. What only a
handler needs is imported lazily, so that every subcommand starts quickly.
"""

import argparse
import signal
import sys
from collections.abc import Sequence

from nbdist.errors import CellError, NbdistError

from . import clusters, export, run, runs
from .start_options import join_passthrough_values

_COMMAND_MODULES = [run, clusters, runs, export]


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the subcommand in `arguments` or `sys.argv`, and returns its exit status."""
    parser = argparse.ArgumentParser("nbdist", description="Distributed PyTorch for notebooks.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _COMMAND_MODULES:
        module.add_commands(subparsers)
    arguments = sys.argv[1:] if arguments is None else arguments
    options = parser.parse_args(join_passthrough_values(arguments))
    try:
        return int(options.handler(options))
    except (NbdistError, ValueError) as error:
        print(f"nbdist: {error}", file=sys.stderr)
        return _get_exit_status(error)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _get_exit_status(error: Exception) -> int:
    """Returns the status that the lowest rank passed to `sys.exit`, or else 1."""
    failures = error.failures.values() if isinstance(error, CellError) else ()
    statuses = (
        int(f.message) for f in failures if f.name == "SystemExit" and f.message.isdecimal()
    )
    return next(statuses, 0) or 1
