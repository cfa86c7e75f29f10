"""Finds the MPI library of an environment that this one inherits its packages from."""

import os
import sys
from pathlib import Path

LIBRARY_VARIABLE = "MPI4PY_LIBMPI"


def build_library_variables(mpiexec: str) -> dict[str, str]:
    """Points mpi4py to the library of an inherited `mpiexec`, where it does not search."""
    prefix = Path(mpiexec).parent.parent.resolve()
    if prefix not in list_inherited_mpi_prefixes():
        return {}
    return {LIBRARY_VARIABLE: os.environ.get(LIBRARY_VARIABLE, str(prefix / "lib"))}


def list_inherited_mpi_prefixes() -> list[Path]:
    """Returns the other environments that have an MPI library, and whose packages are importable.

    A `.pth` file, `PYTHONPATH` or `--system-site-packages` puts them on `sys.path`. `/usr` is
    excluded, because `PATH` selects among the system's MPIs.
    """
    entries = (Path(entry).resolve() for entry in map(str, sys.path) if os.path.isabs(entry))
    prefixes = (entry.parents[2] for entry in entries if entry.match("lib*/python*/*-packages"))
    return [
        prefix
        for prefix in prefixes
        if prefix not in (Path(sys.prefix).resolve(), Path("/usr"))
        and any(prefix.glob("lib/libmpi.*"))
    ]
