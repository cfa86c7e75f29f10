"""The options of the cell magic `%%distributed`.

To add one, declare it here and apply it in `DistributedMagics._run_cell`, in distributed.py.
"""

import argparse
from typing import Any

from .parser import MagicArgumentParser
from .sweep_options import add_sweep_options


class _RefuseRankAction(argparse.Action):
    """`--rank` belongs to `%distributed pull`. On a cell it could mean either of two things."""

    def __call__(self, parser: Any, _namespace: Any, rank: Any, _option: Any = None) -> None:
        parser.error(
            f"a cell has no option --rank. Use `--ranks {rank}` to run it on that rank only, "
            f"or `--pull x@{rank}` to pull x from that rank."
        )


def _create_cell_parser() -> MagicArgumentParser:
    parser = MagicArgumentParser("%%distributed", description="Run this cell on every rank.")
    as_list: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    add_option = parser.add_argument
    add_option("--ranks", **as_list, metavar="0,2-3", help="run on these ranks only")
    add_option("--push", **as_list, metavar="a,b", help="first copy these variables to the ranks")
    add_option("--pull", **as_list, metavar="x,y@0", help="afterwards copy these to the kernel")
    add_option("--name", metavar="RUN", help="the name of the run that this cell logs")
    add_option(
        "--timeout", type=float, metavar="SECONDS", help="interrupt the cell after this long"
    )
    add_option(
        "--max-restarts", type=int, metavar="N", help="run it again on new ranks if a rank dies"
    )
    add_option("--profile", action="store_true", help="show where each rank spent its time")
    add_option("--no-plot", action="store_true", help="draw no plot of what is logged")
    add_option(
        "--background", action="store_true", help="return at once, and leave the cell running"
    )
    add_option("--rank", nargs="?", const="0", action=_RefuseRankAction, help=argparse.SUPPRESS)
    # Set by `%distributed auto on`, for a cell whose source has no `%%distributed` line.
    add_option("--implied", action="store_true", help=argparse.SUPPRESS)
    add_sweep_options(parser)
    return parser


CELL_PARSER = _create_cell_parser()
