"""The options that `%distributed start` and `nbdist run` share."""

import argparse
from collections.abc import Sequence
from typing import Any

DETACHMENT_OPTIONS = frozenset({"name", "detached", "idle_timeout"})
"""Any of these arguments of `Cluster` requests a detached cluster."""
# Their values begin with a dash, so argparse would take them for options unless joined by "=".
_PASSTHROUGH_OPTIONS = {"--mpi-args", "--slurm-args"}


class _JoinTokensAction(argparse.Action):
    """Stores one string, so that a list may contain unquoted spaces. A repeat adds a line."""

    def __call__(self, _parser: Any, namespace: Any, tokens: Any, _option: Any = None) -> None:
        lines = getattr(namespace, self.dest), " ".join(tokens)
        setattr(namespace, self.dest, "\n".join(filter(None, lines)))


def add_hosts_option(parser: argparse.ArgumentParser, token_count: int | str = "+") -> None:
    parser.add_argument(
        "--hosts",
        nargs=token_count,
        action=_JoinTokensAction,
        metavar="a:4,b:4",
        help="or a hostfile",
    )


def add_start_options(parser: argparse.ArgumentParser, hosts_token_count: int | str = "+") -> None:
    """`hosts_token_count` is the `nargs` of `--hosts`, which must not consume a positional."""
    add_option = parser.add_argument
    passthrough: dict[str, Any] = {"nargs": 1, "action": _JoinTokensAction, "metavar": '"..."'}
    add_option("-n", type=int, help="how many (default: the GPUs, or else the cores, from 2 to 8)")
    add_option(
        "--threads", type=int, metavar="T", help="for each rank (default: its share of the cores)"
    )
    add_option("--mpiexec", metavar="PATH", help="the MPI launcher to use")
    add_option("--mpi-args", **passthrough, help="more arguments for the launcher")
    add_hosts_option(parser, hosts_token_count)
    add_option(
        "--launcher", type=str.lower, choices=["mpi", "slurm"], help="slurm asks Slurm for hosts"
    )
    add_option("--partition", "-p", metavar="P", help="for Slurm")
    add_option("--nodes", "-N", type=int, help="for Slurm")
    add_option("--time", metavar="H:MM:SS", help="for Slurm")
    add_option("--slurm-args", **passthrough, help="more arguments for salloc")
    add_option("--name", help="of a detached cluster; if it is running, this attaches")
    add_option(
        "--detach",
        action="store_const",
        const=True,
        dest="detached",
        help="let the ranks outlive this process",
    )
    add_option(
        "--idle-timeout",
        type=float,
        metavar="HOURS",
        help="with no job and no client, until a detached cluster ends (default: 24)",
    )


def join_passthrough_values(arguments: Sequence[str]) -> list[str]:
    """Converts `--mpi-args -l` to `--mpi-args=-l`."""
    tokens = list(arguments)
    for index, token in enumerate(tokens):
        if token in _PASSTHROUGH_OPTIONS:
            tokens[index : index + 2] = ["=".join(tokens[index : index + 2])]
    return tokens
