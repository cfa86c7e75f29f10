"""Splits the ranks' environment into what the launcher forwards and what the ranks set themselves.

Between hosts a launcher sends variables in clear, so it gets only those that are needed before a
rank can receive the others. On one host it gets all that it can take: `execve` limits their size,
and `mpiexec.gforker` their number. The remainder goes into `VARIABLES_FILE`, which is in a private
directory and reaches other hosts only over the heartbeat server's encrypted connection.
"""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from nbdist.tracking.secret_names import is_secret_value

_MAX_VARIABLE_BYTES = 2**17 - 1  # Linux's MAX_ARG_STRLEN, which includes the terminator
_POINTER_BYTES = 8
_MAX_GFORKER_VARIABLES = 180  # it has room for 200, including its own
# A remote rank has all of its variables when it loads MPI, so MPI's library needs none of these.
_STARTUP_NAMES = (
    # The login, and ssh.
    r"PATH|HOME|USER|LOGNAME|SHELL|TMPDIR|TMP|TEMP|TZ|LANG|XDG_RUNTIME_DIR|(LC_|SSH_|KRB5).*"
    # The dynamic loader, the interpreter, and the wrappers and `sitecustomize` of modules.
    r"|(LD_|DYLD_|GLIBC_|MALLOC_|PYTHON|COVERAGE_|OPENSSL_|EBPYTHON|EBROOT|NIX_).*"
    r"|VIRTUAL_ENV|CONDA_PREFIX|(APPTAINER|SINGULARITY)_.*"
    # nbdist, and the libraries that a rank or its monitor imports first.
    r"|(NBDIST_|NPY_|NUMPY_|OMP_|GOMP_|KMP_|MKL_|OPENBLAS_|BLIS_|CUDA_|GLOO_|NCCL_).*"
    # MPI's launchers and their helpers.
    r"|(MPI|HYDRA_|I_MPI_|MV2_|MVP_|OMPI_|OPAL_|PRTE_|PMIX_|HWLOC_|UCX_).*"
    # Schedulers, which the launchers also detect.
    r"|(SLURM_|SALLOC_|SRUN_|PYXIS_|ENROOT_|PBS_|LSB_|LSF_|SGE_|PE_|COBALT_|LOADL_).*|JOB_ID|ARC"
)


def select_launcher_variables(
    environment: Mapping[str, str], arguments: Sequence[str] = ()
) -> dict[str, str]:
    """Returns the variables for a program that contacts other hosts, such as mpiexec or salloc.

    They include those that its `arguments` name, as in `-x NAME`, but never a secret.
    """
    named = set(re.findall(r"\w+", " ".join(arguments)))
    needed = {
        name: value
        for name, value in environment.items()
        if (name in named or _is_startup_variable(name)) and not is_secret_value(name, value)
    }
    return _apply_limits(needed, len(needed))


def split_environment(
    environment: Mapping[str, str], program: str
) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the variables with which to start a local `program`, and those beyond its limits."""
    is_gforker = Path(program).resolve().name == "mpiexec.gforker"
    max_count = _MAX_GFORKER_VARIABLES if is_gforker else len(environment)
    forwarded = _apply_limits(environment, max_count)
    return forwarded, dict(environment.items() - forwarded.items())


def _apply_limits(environment: Mapping[str, str], max_count: int) -> dict[str, str]:
    """Prefers startup variables, then secrets, which should not be in a file, then short ones."""
    free_bytes = os.sysconf("SC_ARG_MAX") // 2  # the arguments and the launcher's variables count
    sizes = {name: len(os.fsencode(f"{name}={value}")) for name, value in environment.items()}

    def get_priority(name: str) -> tuple[bool, bool, int]:
        return _is_startup_variable(name), is_secret_value(name, environment[name]), -sizes[name]

    selected: dict[str, str] = {}
    for name in sorted(sizes, key=get_priority, reverse=True):
        if len(selected) < max_count and sizes[name] <= min(free_bytes, _MAX_VARIABLE_BYTES):
            selected[name] = environment[name]
            free_bytes -= sizes[name] + 1 + _POINTER_BYTES
    return selected


def _is_startup_variable(name: str) -> bool:
    return bool(re.fullmatch(_STARTUP_NAMES, name))
