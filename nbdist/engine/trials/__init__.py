"""Runs a sweep's trials on a rank, so that none affects another or the notebook."""

from .execution import run_trial
from .isolation import load_code, unload_code

__all__ = ["load_code", "run_trial", "unload_code"]
