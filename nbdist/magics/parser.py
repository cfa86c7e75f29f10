"""Parses the arguments of a magic: quoting, comments, and lists of variable names."""

import argparse
import re
import shlex
from typing import Any, NoReturn

from IPython.core.error import UsageError

from nbdist.cli.start_options import join_passthrough_values

# Group 1 matches quoted text, in which # is literal. So is a # inside an argument.
_COMMENT_PATTERN = re.compile(r"""("[^"]*"|'[^']*')|(?<!\S)#.*""")


class _StoreOnceAction(argparse.Action):
    """Refuses a second, different value, with which argparse would replace the first."""

    def __call__(self, _parser: Any, namespace: Any, value: Any, _option: Any = None) -> None:
        if (previous := getattr(namespace, self.dest)) not in (self.default, value):
            raise argparse.ArgumentError(
                self, f"takes one value, but got {previous!r} and {value!r}; remove one"
            )
        setattr(namespace, self.dest, value)


class MagicArgumentParser(argparse.ArgumentParser):
    """An argument parser that raises IPython's `UsageError` instead of exiting.

    It matches no option by a prefix, and drops no value of a repeated option.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.allow_abbrev = False
        self.register("action", None, _StoreOnceAction)
        self.color = False  # the help text also becomes a docstring

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\n{self.format_usage().strip()}")

    def parse_line(self, line: str) -> argparse.Namespace | None:
        """Returns the options in `line`, or None after printing the help for `--help`."""
        try:
            tokens = shlex.split(_COMMENT_PATTERN.sub(lambda match: match[1] or "", line))
        except ValueError as error:
            self.error(str(error))
        tokens = join_passthrough_values(tokens)
        if tokens and not tokens[0].startswith("-"):
            tokens[0] = tokens[0].lower()  # subcommands are case-insensitive
        try:
            return self.parse_args(tokens)
        except SystemExit:
            return None


def split_variable_names(tokens: list[str]) -> list[str]:
    """Names may be separated by commas, spaces or both. `x @ 0` becomes `x@0`."""
    return re.sub(r"\s*@\s*", "@", " ".join(tokens)).replace(",", " ").split()


def parse_pull_source(token: str, default_rank: int | None) -> tuple[str, int | None]:
    """Parses `model@0` to `("model", 0)`, and `model` to `("model", default_rank)`."""
    name, separator, rank = token.partition("@")
    if not name.isidentifier() or (separator and not rank.isdecimal()):
        raise UsageError(f"{token!r} is not a variable's name, or a name and a rank like model@0")
    return name, int(rank) if separator else default_rank
