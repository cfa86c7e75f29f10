"""The working directory of this process."""

import os

from nbdist.errors import ClusterError


def get_working_directory() -> str | None:
    """Returns None if the directory has been deleted."""
    try:
        return os.getcwd()
    except OSError:
        return None


def require_working_directory() -> str:
    """Raises `ClusterError` if the directory has been deleted, since no rank can start there."""
    if (directory := get_working_directory()) is None:
        raise ClusterError("the working directory has been deleted. %cd to an existing one.")
    return directory
