"""What the methods of `Run`, `RunList` and `Sweep` need from modules that import them."""

from collections.abc import Callable
from typing import Any

lazy from matplotlib.figure import Figure


class RunHooks:
    """`nbdist.bootstrap` sets its attributes."""

    exit_run: Callable[[Any, BaseException | None], None]
    """Takes a `Run`, and the exception that leaves its `with` block."""
    draw_run: Callable[[Any], Figure]
    delete_run: Callable[[Any], None]
    format_runs: Callable[[Any], str]
    """Takes a `RunList`."""
    display_sweep: Callable[[Any, Any], None]
    """Takes a `SweepProgress` and a `RunList`."""


hooks = RunHooks()
