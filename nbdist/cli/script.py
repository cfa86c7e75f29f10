"""Runs a script under `mpiexec`, or as a cluster's job if it needs a supervisor."""

import os
import shlex
import signal
import sys
from typing import Any, NoReturn

from nbdist.supervisor.launchers.mpiexec import find_mpiexec
from nbdist.supervisor.launchers.settings import Settings
from nbdist.supervisor.launchers.slurm import Allocation
from nbdist.system.interrupts import InterruptGuard
lazy from nbdist.cluster import Cluster

# Only a rank's own host knows its share of the CPUs.
_REMOTE_BOOTSTRAP = """\
import os, sys
from nbdist.system.cpus import count_usable_cpus
from nbdist.system.environment import get_launcher_local_placement
thread_count = max(1, count_usable_cpus() // get_launcher_local_placement()[1])
os.environ.setdefault("OMP_NUM_THREADS", str(thread_count))
os.environ.update({variables!a})
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""


def launch_script(command: list[str], options: dict[str, Any]) -> NoReturn:
    """Replaces this process by the launcher, which thus gets its input and signals.

    Args:
        command: The script's path, and its arguments.
        options: The arguments of `Cluster`.
    """
    # Unlike the launcher of a local cluster, this one ends all ranks when one is killed.
    options = {**options, "mpiexec": find_mpiexec(options.get("mpiexec"), is_local=False)}
    settings = Settings.from_options(**options)
    environment, hosts = settings.build_environment(), settings.hosts
    environment.setdefault("PYTHONUNBUFFERED", "1")  # a rank's output is a pipe
    if settings.slurm:
        with InterruptGuard(redeliver=False) as interrupts:
            allocation = Allocation(settings.slurm, settings.size, interrupts)
        environment, hosts = environment | allocation.variables, allocation.hosts
        for descriptor in allocation.holding_descriptors:  # so the job ends with the launcher
            os.set_inheritable(descriptor, True)
    code = _REMOTE_BOOTSTRAP.format(variables=settings.get_required_variables())
    interpreter = [sys.executable] if settings.is_local else [sys.executable, "-c", code]
    arguments = settings.build_command(*interpreter, *command, hosts=hosts)
    sys.stdout.flush()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it
    os.execve(arguments[0], arguments, environment)


def run_script_as_job(command: list[str], options: dict[str, Any], max_restarts: int) -> int:
    """Runs the script with `%run`. On a detached cluster, it returns once the job has started."""
    # Not `run_line_magic`, which would expand `$name` and `{name}` in the arguments.
    code = f"get_ipython().find_line_magic('run')({shlex.join(['-G', '--', *command])!r})"
    with Cluster(**options) as cluster:
        view = cluster.options(max_restarts=max_restarts)
        if cluster.name:
            view.execute_in_background(code)
            print(
                f"{command[0]} is running. `%distributed attach {cluster.name}` shows its output."
            )
        else:
            view.execute(code)
    return 0
