"""Omits work that ipyparallel's and ipykernel's imports do for features that nbdist does not use.

They have no options for it, and it delays every start of a cluster.
"""

import importlib
import sys
from types import ModuleType

from nbdist.system.import_hook import call_after_import


def skip_launcher_search() -> None:
    """ipyparallel reads every installed package's entry points four times, for a help text."""

    def remove_help_property(traitlets: ModuleType) -> None:
        traitlets.Launcher.help = ""

    if "ipyparallel" not in sys.modules:
        call_after_import("ipyparallel.traitlets", remove_help_property)


def import_scheduler_without_numpy() -> None:
    """nbdist sends nothing to the controller's task scheduler."""
    _import_without("ipyparallel.controller.task_scheduler", "numpy")


def import_debugger_without_debugpy() -> None:
    """Every kernel imports Jupyter's debugger, but no front end connects to a rank's."""
    _import_without("ipykernel.debugger", "debugpy")


def _import_without(module_name: str, optional_dependency: str) -> None:
    """Imports a module as if `optional_dependency` were missing. Later imports still find that."""
    if optional_dependency not in sys.modules:
        sys.modules[optional_dependency] = None  # type: ignore[assignment]
        try:
            importlib.import_module(module_name)
        finally:
            del sys.modules[optional_dependency]
