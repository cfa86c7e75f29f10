"""The subcommands of the line magic `%distributed`, and their options.

Subcommand `x` calls `DistributedMagics._handle_x`, in distributed.py, with its options as keyword
arguments. The options of `%%distributed` are in cell_options.py.
"""

from nbdist.cli.start_options import add_hosts_option, add_start_options

from .parser import MagicArgumentParser


def _create_line_parser() -> tuple[MagicArgumentParser, list[MagicArgumentParser]]:
    """Returns the parser of `%distributed`, and those of its subcommands."""
    parser = MagicArgumentParser("%distributed", description="Manage the ranks.")
    subparsers = parser.add_subparsers(
        dest="command", required=True, metavar="COMMAND", prog="%distributed"
    )
    add_command = subparsers.add_parser

    start = add_command("start", help="start the ranks, or attach to a detached cluster")
    add_start_options(start)

    attach = add_command("attach", help="attach to a detached cluster")
    attach.add_argument("name", nargs="?", metavar="NAME", help="(default: the only one)")

    add_command("stop", help="end the ranks; their variables are lost")

    restart = add_command("restart", help="replace the ranks with new ones")
    restart.add_argument("-n", type=int, help="how many (default: as before)")
    add_hosts_option(restart)
    restart.add_argument(
        "--keep",
        nargs="+",
        action="extend",
        default=[],
        metavar="a,b",
        help="variables to carry over",
    )
    restart.add_argument(
        "--keep-all", action="store_true", help="carry over all that can be, and list the rest"
    )

    add_command("stacks", help="show where the busy ranks are")
    interrupt = add_command("interrupt", help="interrupt all jobs, and ranks that are still busy")
    wait = add_command("wait", help="wait for all background cells")
    for command in interrupt, wait:
        command.add_argument(
            "--ranks", nargs="+", metavar="0,2-3", help="only those on these ranks"
        )

    auto = add_command("auto", help="send every cell to the ranks; %%%%local escapes")
    auto.add_argument("state", type=str.lower, choices=["on", "off"])

    debug = add_command("debug", help="open a debugger where the latest cell failed")
    debug.add_argument("--rank", type=int, metavar="R", help="(default: the rank that caused it)")

    add_command("status", help="list the ranks")
    add_command("dashboard", help="compare the stored runs")

    trace = add_command("trace", help="write the ranks' latest collectives as a Chrome trace")
    trace.add_argument("file", nargs="?", default="trace.json")

    push = add_command("push", help="copy variables to the ranks")
    push.add_argument("names", nargs="+")

    pull = add_command("pull", help="copy variables to the kernel, as lists by rank")
    pull.add_argument("names", nargs="+", help="a@R takes the value from rank R alone")
    pull.add_argument("--rank", type=int, metavar="R", help="take all values from this rank alone")

    scatter = add_command("scatter", help="split variables among the ranks, along axis 0")
    scatter.add_argument("names", nargs="+")

    gather = add_command("gather", help="join the ranks' parts of variables in the kernel")
    gather.add_argument("names", nargs="+")
    for command in push, pull, scatter, gather:
        command.add_argument("--ranks", nargs=1, metavar="0,2-3", help="use these ranks only")
    return parser, list(subparsers.choices.values())


LINE_PARSER, _SUBCOMMAND_PARSERS = _create_line_parser()


def format_line_help() -> str:
    """Returns the help of `%distributed`, followed by a usage line for each subcommand."""
    usage_lines = (
        " ".join(parser.format_usage().replace("[-h]", "").split()[1:])
        for parser in _SUBCOMMAND_PARSERS
    )
    return "\n".join([LINE_PARSER.format_help(), *usage_lines])
