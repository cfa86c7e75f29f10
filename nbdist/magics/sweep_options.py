"""The options of `%%distributed --sweep`."""

from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from IPython.core.error import UsageError

from .parser import MagicArgumentParser

_KEYWORDS = (
    *("trial_count", "ranks_per_trial", "minimize", "maximize"),
    *("prune", "repeat_count", "seed", "resume"),
)
"""The options that are arguments of `run_sweep`."""
_REMEDY_BY_REFUSED_OPTION = {
    "pull": "A trial's variables end with it; log its results with nbdist.log.",
    "max_restarts": "A sweep continues after a rank's death, and --resume reruns failed trials.",
    "profile": "Profile one setting in a cell of its own.",
}


def add_sweep_options(parser: MagicArgumentParser) -> None:
    add_option = parser.add_argument_group("sweeps").add_argument
    add_option("--sweep", metavar="SPACE", help="run once for each setting in this kernel's dict")
    add_option("--trial-count", type=int, metavar="N", help="the number of settings to try")
    add_option("--ranks-per-trial", type=int, metavar="K", help="the size of each trial's world")
    add_option("--minimize", metavar="METRIC", help="the best trial has its lowest last value")
    add_option("--maximize", metavar="METRIC", help="the best trial has its highest last value")
    add_option("--prune", action="store_const", const=True, help="stop lagging trials early")
    add_option("--repeat-count", type=int, metavar="N", help="the number of seeds of each setting")
    add_option("--seed", type=int, metavar="N", help="seeds the trials and the search")
    add_option("--resume", action="store_const", const=True, help="skip the completed trials")


def parse_sweep_arguments(options: Namespace, namespace: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments of `run_sweep`, or {} if the cell is no sweep."""
    given = {name: value for name in _KEYWORDS if (value := getattr(options, name)) is not None}
    if options.sweep is None:
        if given:
            raise UsageError(f"{_format_option(next(iter(given)))} needs --sweep SPACE")
        return {}
    for name, remedy in _REMEDY_BY_REFUSED_OPTION.items():
        if getattr(options, name):
            raise UsageError(f"{_format_option(name)} cannot be used with --sweep. {remedy}")
    if not isinstance(space := namespace.get(space_name := options.sweep.strip()), Mapping):
        actual = f"a {type(space).__name__}" if space_name in namespace else "not defined there"
        raise UsageError(
            f"--sweep takes the name of a dict in the kernel, but {space_name!r} is {actual}. "
            'First assign one in a cell without %%distributed: space = {"lr": [0.1, 0.01]}'
        )
    name = options.name or space_name
    return given | {"space": space, "name": name, "background": options.background}


def _format_option(name: str) -> str:
    return f"--{name.replace('_', '-')}"
