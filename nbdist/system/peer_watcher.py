"""Ends a script's rank that waits in `MPI_Init` for a peer that has already exited.

MPICH's launchers ignore a process that exits without having used MPI, and mpi4py holds the GIL in
`MPI_Init`. So this file runs as a separate process, and imports nothing from nbdist.
"""

import os
import select
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

LAUNCHER_NAMES = ("mpiexec", "mpirun", "hydra_pmi_proxy")
_POLL_INTERVAL_SECONDS = 0.5
_MAX_INCOMPLETE_POLLS = 4  # the launcher may still be starting the peers


@contextmanager
def watch_local_peers(local_size: int) -> Iterator[None]:
    """Kills this process if, during the block, its host has fewer than `local_size` ranks."""
    command = [sys.executable, "-P", __file__, str(os.getpid()), str(local_size)]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as watcher:
        try:
            yield
        finally:
            watcher.kill()


def _run_watcher(rank_pid: int, local_size: int) -> None:
    """Returns when standard input closes, as it does if the rank dies."""
    incomplete_polls = 0
    while not select.select([sys.stdin], [], [], _POLL_INTERVAL_SECONDS)[0]:
        import psutil  # only for a slow start

        with suppress(psutil.Error, StopIteration):
            rank = psutil.Process(rank_pid)
            launcher = next(p for p in rank.parents() if p.name().startswith(LAUNCHER_NAMES))
            live_count = sum(p.status() != psutil.STATUS_ZOMBIE for p in launcher.children())
            incomplete_polls = incomplete_polls + 1 if live_count < local_size else 0
            if incomplete_polls >= _MAX_INCOMPLETE_POLLS:
                sys.stderr.write(
                    f"nbdist: {local_size - live_count} of the {local_size} ranks on this host "
                    "exited before their first nbdist call, which the others wait for. Every "
                    "rank must make that call, for example nbdist.rank(), before it exits.\n"
                )
                rank.kill()
                return


if __name__ == "__main__":
    _run_watcher(*map(int, sys.argv[1:]))
