"""Finds the MPI launcher."""

import os
import shlex
import shutil
import sys
import sysconfig

from nbdist.errors import ClusterError
from nbdist.system.mpi_library import LIBRARY_VARIABLE, list_inherited_mpi_prefixes

MPI_INSTALL_HINT = f"Install one with:\n  {shlex.quote(sys.executable)} -m pip install mpich"


def find_mpiexec(mpiexec: str | os.PathLike[str] | None, is_local: bool) -> str:
    """Returns the absolute path of `mpiexec`, or else the default launcher."""
    if mpiexec:
        if path := shutil.which(os.path.expanduser(mpiexec)):
            return os.path.abspath(path)
        raise ClusterError(f"mpiexec={os.fspath(mpiexec)!r} does not exist or is not executable")
    # Unless MPI4PY_LIBMPI is set, mpi4py prefers an MPI in its own environment, and the launcher
    # must match the library. Of MPICH's launchers, only gforker opens no port.
    if LIBRARY_VARIABLE not in os.environ:
        directories = [sysconfig.get_path("scripts"), sysconfig.get_path("scripts", "posix_user")]
        directories += [str(prefix / "bin") for prefix in list_inherited_mpi_prefixes()]
        for directory in directories:
            for name in ("mpiexec.gforker", "mpiexec") if is_local else ("mpiexec",):
                if path := shutil.which(name, path=directory):
                    return path
    if path := shutil.which("mpiexec"):
        return path
    raise ClusterError(f"no MPI was found: there is no mpiexec. {MPI_INSTALL_HINT}")
