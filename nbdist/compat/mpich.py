"""The name of MPICH's shared-memory segment, which MPICH offers no way to query or choose.

Under `mpiexec.gforker` it depends only on the launcher's pid. If ranks are killed during their
start, the segment stays, and `MPI_Init` aborts in a later launch whose launcher reuses that pid.
"""

from contextlib import suppress
from pathlib import Path

_FNV_OFFSET_BASIS, _FNV_PRIME = 2166136261, 16777619


def get_segment_path(launcher_pid: int) -> Path:
    """The name holds the 32-bit FNV-1a hash of the launch's PMI job id."""
    job_hash = _FNV_OFFSET_BASIS
    for byte in f"kvs_{launcher_pid}_0".encode():
        job_hash = (job_hash ^ byte) * _FNV_PRIME % 2**32
    return Path(f"/dev/shm/mpich_shm_{job_hash:x}_0")


def remove_stale_segment(launcher_pid: int, modified_before: float) -> None:
    """`modified_before` is a Unix time that protects a segment that starting ranks have created."""
    path = get_segment_path(launcher_pid)
    with suppress(FileNotFoundError, PermissionError):
        if path.stat().st_mtime < modified_before:
            path.unlink()
