"""The baseline MPI libraries, each installed in a separate virtual environment."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parent.parent


class MpiLibrary(NamedTuple):
    """An MPI implementation: its PyPI package, its shared library and its launcher."""

    name: str
    package: str
    file_name: str
    # The launcher with its fastest options: with one CPU per rank, and oversubscribed.
    bound_command: str
    unbound_command: str

    def run_module(self, rank_count: int, bind_to_cpus: bool, module: str, *arguments: str) -> Any:
        """Runs `module` under this MPI, and returns its last line of output, parsed as JSON."""
        venv_directory = ROOT / "build/peers" / self.package
        if not any(venv_directory.glob(f"**/{self.file_name}")):
            subprocess.run([sys.executable, "-m", "venv", venv_directory], check=True)
            subprocess.run([venv_directory / "bin/pip", "install", "-q", self.package], check=True)
        library_path = next(venv_directory.glob(f"**/{self.file_name}"))
        launcher, *options = (self.bound_command if bind_to_cpus else self.unbound_command).split()
        output = subprocess.check_output(
            [
                venv_directory / "bin" / launcher,
                *options,
                "-n",
                str(rank_count),
                sys.executable,
                "-m",
                module,
                *arguments,
            ],
            env=os.environ
            | {
                "MPI4PY_LIBMPI": str(library_path),
                "PATH": f"{venv_directory / 'bin'}{os.pathsep}{os.environ['PATH']}",
                "OMP_NUM_THREADS": "1",
                "UCX_TLS": "self,sm",
                "GLOO_SOCKET_IFNAME": "lo",
            },
            cwd=ROOT,
            text=True,
        )
        return json.loads(output.splitlines()[-1])


_OPEN_MPI_COMMAND = "mpiexec --allow-run-as-root --mca pml ob1 --mca btl self,sm"
_INTEL_MPI_COMMAND = "mpiexec -launcher fork -host 127.0.0.1 -genv I_MPI_FABRICS shm"
MPI_LIBRARIES = [
    MpiLibrary("MPICH", "mpich", "libmpi.so.12", "mpiexec -bind-to core", "mpiexec"),
    MpiLibrary(
        "Open MPI",
        "openmpi",
        "libmpi.so.40",
        _OPEN_MPI_COMMAND,
        f"{_OPEN_MPI_COMMAND} --oversubscribe --bind-to none --mca mpi_yield_when_idle 1",
    ),
    MpiLibrary(
        "Intel MPI",
        "impi-rt",
        "libmpi.so.12",
        _INTEL_MPI_COMMAND,
        f"{_INTEL_MPI_COMMAND} -genv I_MPI_THREAD_YIELD 2 -genv I_MPI_SPIN_COUNT 1",
    ),
]
