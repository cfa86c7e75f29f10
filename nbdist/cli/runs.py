"""`nbdist runs` and `nbdist watch`, which list the stored runs and follow one."""

import ast
import os
import re
import shutil
import signal
import sys
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

lazy from nbdist.display.formatting import abbreviate_text
lazy from nbdist.display.run_listing import format_run_table
lazy from nbdist.display.run_watcher import watch_run
lazy from nbdist.tracking import listing, store
lazy from nbdist.tracking.run_filter import RunFilter


def add_commands(subparsers: Any) -> None:
    parser = subparsers.add_parser("runs", help="list the stored runs, oldest first")
    parser.add_argument("--name", metavar="PATTERN", help="a name, or a pattern such as 'resnet*'")
    parser.add_argument("--status", action="append", help="such as finished, or failed,killed")
    parser.add_argument("--sweep", metavar="ID", help="only the trials of that sweep")
    parser.add_argument(
        "--param",
        "--params",
        action="extend",
        nargs="+",
        type=_parse_params,
        default=[],
        metavar="KEY=VALUE",
        help="a parameter's value, such as lr=0.1 or optimizer.name=adam",
    )
    parser.set_defaults(handler=partial(_run_with_stdout, _print_runs))
    parser = subparsers.add_parser("watch", help="follow a run until it ends")
    parser.add_argument(
        "run",
        nargs="?",
        metavar="RUN",
        help="a number from `nbdist runs`, a name, or part of an id; by default, the newest "
        "running run, or else the newest",
    )
    parser.set_defaults(handler=partial(_run_with_stdout, lambda options: watch_run(options.run)))


def _parse_params(text: str) -> list[tuple[str, list[Any]]]:
    """A comma separates parameters only before a key, since a value may be a list."""
    return [_parse_param(part) for part in re.split(r",(?=\s*[\w./-]+\s*=)", text)]


def _parse_param(text: str) -> tuple[str, list[Any]]:
    """Returns the key, and the values that the text may stand for."""
    key, separator, value = map(str.strip, text.partition("="))
    if not (key and separator) or key[-1] in "<>!":
        raise ArgumentTypeError(f"expected KEY=VALUE, such as lr=0.1, got {text!r}")
    value = value.removeprefix("=").strip(" ,")  # as in "lr == 0.1,"
    constant = {"true": "True", "false": "False", "none": "None", "null": "None"}.get(value.lower())
    try:
        return key, [value, ast.literal_eval(constant or value)]
    except ValueError, SyntaxError, TypeError:
        return key, [value]


def _run_with_stdout(handler: Callable[[Namespace], int], options: Namespace) -> int:
    """Calls `handler`. Unencodable characters are replaced, and a broken pipe is no error."""
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        status = handler(options)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        return 128 + signal.SIGPIPE
    return status


def _print_runs(options: Namespace) -> int:
    runs = list(listing.runs(name=options.name, status=options.status, sweep=options.sweep))
    for key, values in chain.from_iterable(options.param):
        filters = [RunFilter(None, None, {key: value}) for value in values]
        runs = [run for run in runs if any(each.match_run(run) for each in filters)]
    numbers = {run_id: number for number, run_id in enumerate(listing.list_run_ids(), 1)}
    if runs_by_number := {str(numbers[run.id]): run for run in runs if run.id in numbers}:
        width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
        print(format_run_table(runs_by_number, width))
    else:
        directory = abbreviate_text(str(store.get_runs_directory()), 200)
        print(f"No run in {directory} matches." if numbers else f"There is no run in {directory}.")
    return 0
