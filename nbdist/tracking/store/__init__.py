"""The runs on disk: an SQLite file for each, with one writer. docs/store-format.md describes it.

With a file to itself, a run needs no lock, and a damaged or newer file affects no other run.
"""

from .directories import (
    create_directory,
    create_private_file,
    get_run_path,
    get_runs_directory,
    list_run_ids,
)
from .directory_writer import DirectoryWriter
from .reader import load_run
from .writer import RunFile

__all__ = [
    "DirectoryWriter",
    "RunFile",
    "create_directory",
    "create_private_file",
    "get_run_path",
    "get_runs_directory",
    "list_run_ids",
    "load_run",
]
