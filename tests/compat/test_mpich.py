"""What nbdist.compat.mpich assumes about MPICH, and how a cluster uses it."""

import os
import subprocess
import sys

import psutil
import pytest
from support import assert_healthy

import nbdist
from nbdist.compat.mpich import get_segment_path


def test_segment_name_follows_from_launcher_pid():
    source = "from mpi4py import MPI; print(open('/proc/self/maps').read())"
    command = [f"{sys.prefix}/bin/mpiexec.gforker", "-n", "1", sys.executable, "-c", source]
    environment = os.environ | {"UCX_TLS": "self,sm"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as launcher:
        assert str(get_segment_path(launcher.pid)) in launcher.communicate()[0].split()


def test_cluster_starts_despite_stale_segment(monkeypatch):
    class PopenWithStaleSegment(psutil.Popen):
        def __init__(self, command, **options):
            super().__init__(command, **options)
            if "gforker" in command[0]:
                get_segment_path(self.pid).write_bytes(b"\x01" * 4_233_472)
                os.utime(get_segment_path(self.pid), (0, 0))

    monkeypatch.setattr(psutil, "Popen", PopenWithStaleSegment)
    with nbdist.Cluster(2) as cluster:
        assert_healthy(cluster)


def test_failed_start_leaves_no_segment(tmp_path):
    """The launcher's only rank exits after MPI_Init, without finalizing."""
    source = "from mpi4py import MPI; import os; os._exit(1)"
    launcher = tmp_path / "launcher"
    launcher.write_text(
        f"#!/bin/sh\necho $$ >pid\n"
        f"exec {sys.prefix}/bin/mpiexec.gforker -n 1 {sys.executable} -c '{source}'\n"
    )
    launcher.chmod(0o700)
    with pytest.raises(nbdist.ClusterError, match="did not start"):
        nbdist.Cluster(2, mpiexec=launcher)
    assert not get_segment_path(int((tmp_path / "pid").read_text())).exists()
