"""`nbdist clusters` and `nbdist stop`, which list and end detached clusters."""

import sys
import time
from argparse import Namespace
from typing import Any

from nbdist.errors import ClusterError
lazy from nbdist.daemon import lifecycle, registry
lazy from nbdist.display.charts.tables import format_text_table

_COLUMN_TITLES = "NAME", "RANKS", "STATE", "CLIENT", "STARTED", "PID", "DIRECTORY"


def add_commands(subparsers: Any) -> None:
    parser = subparsers.add_parser("clusters", help="list your detached clusters on this host")
    parser.set_defaults(handler=_print_clusters)
    parser = subparsers.add_parser("stop", help="end detached clusters; their variables are lost")
    parser.add_argument("names", nargs="+", metavar="NAME")
    parser.set_defaults(handler=_stop_clusters)


def _print_clusters(_: Namespace) -> int:
    entries = lifecycle.list_entries()
    rows = [_format_row(entry) for entry in entries if entry.state != "ended"]
    print(format_text_table(_COLUMN_TITLES, rows) if rows else "No detached cluster is running.")
    for entry in entries:
        if entry.state != "ended":
            if entry.version != registry.get_version():
                print(f"Note: the cluster {entry.name!r} runs another version, {entry.version}.")
        elif not entry.is_end_expected:
            print(f"Note: {lifecycle.describe_end(entry)}")
    return 0


def _format_row(entry: registry.ClusterEntry) -> tuple[str, ...]:
    return (
        entry.name,
        str(entry.size or "-"),
        entry.state,
        "attached" if entry.has_client else "none",
        time.strftime("%F %R", time.localtime(entry.start_time)),
        str(entry.pid or "-"),
        entry.working_directory,
    )


def _stop_clusters(options: Namespace) -> int:
    status = 0
    for name in " ".join(options.names).replace(",", " ").split():
        try:
            _stop_cluster(name)
        except (ClusterError, ValueError) as error:
            print(f"nbdist: {error}", file=sys.stderr)
            status = 1
    return status


def _stop_cluster(name: str) -> None:
    entry = lifecycle.refresh_entry(registry.normalize_name(name)) or lifecycle.find_entry(name)
    if entry.state == "ended":
        print(f"Nothing to stop: {lifecycle.describe_end(entry)}")
        lifecycle.acknowledge_end(entry)
    elif lifecycle.stop_daemon(entry):
        print(f"Stopped {entry.name!r}.", *entry.read_notices(), sep="\n")
    else:
        print(f"Killed {entry.name!r}, which did not respond.", *entry.read_notices(), sep="\n")
