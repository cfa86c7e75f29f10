"""Repeated and abbreviated options of the magics."""

import pytest
from IPython.core.error import UsageError

from nbdist.magics.cell_options import CELL_PARSER
from nbdist.magics.line_options import LINE_PARSER


def test_repeated_options_add_up():
    assert LINE_PARSER.parse_line("restart --keep a --keep b c").keep == ["a", "b", "c"]
    assert LINE_PARSER.parse_line("restart").keep == []
    options = LINE_PARSER.parse_line('start --mpi-args "-x A" -n 2 -n 2 --mpi-args -v')
    assert (options.mpi_args.split(), options.n) == (["-x", "A", "-v"], 2)


@pytest.mark.parametrize(
    ("parser", "line", "expected_message"),
    [
        (LINE_PARSER, "start -n 2 -n 4", "-n: takes one value, but got 2 and 4"),
        (LINE_PARSER, "pull a --rank 0 --rank 1", "got 0 and 1"),
        (LINE_PARSER, "start -p a --partition b", "got 'a' and 'b'"),
        (LINE_PARSER, "start --thread 2", "unrecognized arguments: --thread"),
        (CELL_PARSER, "--name a --name b", "got 'a' and 'b'"),
        (CELL_PARSER, "--time 5", "unrecognized arguments: --time"),
        (CELL_PARSER, "--pull x --rank 1", "--ranks 1.*--pull x@1"),
        (CELL_PARSER, "--rank=1", "--ranks 1"),
    ],
)
def test_conflicting_or_abbreviated_option_is_rejected(parser, line, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        parser.parse_line(line)
