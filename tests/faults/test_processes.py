"""Failed starts, and the death of a cluster's processes on one host."""

import subprocess
import sys
import tempfile

import psutil
import pytest
from support import assert_healthy, filter_alive, get_failures, wait_until

import nbdist


@pytest.fixture
def _check_for_leaks(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("t")
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    yield
    assert list(directory.iterdir()) == []
    commands = [" ".join(p.info["cmdline"] or []) for p in psutil.process_iter(["cmdline"])]
    assert [command for command in commands if str(directory) in command] == []


def write_fake_launcher(directory, script):
    path = directory / "launcher"
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


@pytest.mark.usefixtures("_check_for_leaks")
class TestFailedStart:
    """A failed start names the cause, and leaks no process or file."""

    def test_launcher_output_is_reported(self, tmp_path):
        with pytest.raises(nbdist.ClusterError, match=r"(?s)exited with status 3.*no slots left"):
            nbdist.Cluster(
                2, mpiexec=write_fake_launcher(tmp_path, "echo no slots left >&2; exit 3")
            )

    def test_invalid_launcher_argument(self):
        with pytest.raises(nbdist.ClusterError, match="no-such-option"):
            nbdist.Cluster(2, mpi_args="-no-such-option")

    @pytest.mark.slow
    def test_launcher_of_another_mpi(self, tmp_path):
        mismatched_launcher = write_fake_launcher(
            tmp_path, 'shift 2; "$@" & OMPI_COMM_WORLD_RANK=1 "$@"; wait'
        )
        with pytest.raises(nbdist.ClusterError, match=r"started 2 processes .* but MPI sees 1"):
            nbdist.Cluster(2, mpiexec=mismatched_launcher)

    def test_missing_mpi_library(self, monkeypatch):
        monkeypatch.setenv("MPI4PY_LIBMPI", "/no/such/libmpi.so")
        with pytest.raises(nbdist.ClusterError, match="-m pip install mpich"):
            nbdist.Cluster(2, mpiexec=f"{sys.prefix}/bin/mpiexec.gforker")

    def test_missing_launcher(self):
        with pytest.raises(nbdist.ClusterError, match="'/no/such' does not exist"):
            nbdist.Cluster(2, mpiexec="/no/such")


@pytest.mark.slow
def test_killed_launcher_is_reported_and_ranks_exit(private_cluster):
    ranks = [psutil.Process(status.pid) for status in private_cluster.status()]
    ranks[0].parent().parent().kill()
    with pytest.raises(nbdist.ClusterError, match="the launcher was killed"):
        private_cluster.execute("import time; time.sleep(100)")
    wait_until(lambda: not filter_alive(ranks))
    private_cluster.restart()
    assert_healthy(private_cluster)


@pytest.mark.slow
def test_rank_does_not_outlive_its_monitor(private_cluster):
    rank = psutil.Process(private_cluster.status()[1].pid)
    rank.parent().kill()
    wait_until(lambda: not filter_alive([rank]))
    with pytest.raises(nbdist.NbdistError):
        private_cluster.execute("nbdist.barrier()")


def test_undelivered_output_of_dead_rank_is_reported(private_cluster):
    private_cluster.execute("import os, time; print('delivered')")
    code = """
        get_ipython().kernel.session.send = lambda *_, **__: None  # simulates a queued message
        time.sleep(0.05)  # or the flush would be rate-limited
        print("undelivered", flush=True); os._exit(1)
    """
    [failure] = get_failures(private_cluster.options(ranks=[1]), code).values()
    assert failure.traceback.splitlines()[0] == "undelivered"


def test_failed_restart_keeps_old_ranks(private_cluster):
    private_cluster.execute("""
        class Unloadable:
            def __reduce__(self): return divmod, (1, 0)
        x = Unloadable(); y = 5
    """)
    for name in ("x", "missing"):
        with pytest.raises(nbdist.CellError):
            private_cluster.restart(keep=["y", name])
    assert private_cluster.pull("y") == [5, 5]


@pytest.mark.slow
def test_forked_child_of_rank_can_be_terminated(private_cluster):
    private_cluster.options(timeout=20).execute(
        "import multiprocessing, time\ncontext = multiprocessing.get_context('fork')\n"
        "started = context.Event()\n"
        "worker = context.Process(target=lambda: [started.set(), time.sleep(99)])\n"
        "worker.start(); started.wait(); worker.terminate(); worker.join()"
    )
    assert private_cluster.run(lambda: 1) == [1, 1]


def test_rank_monitor_imports_no_numpy_before_fork():
    """NumPy starts threads, and would stay in the memory of every monitor."""
    code = "import sys, nbdist.engine.main, nbdist.engine.remote; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_rank_works_if_its_monitor_imported_the_runtime(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import nbdist.core, nbdist.tracking.lifecycle")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with nbdist.Cluster(2) as cluster:
        cluster.execute("nbdist.log(total=nbdist.allreduce(3))")
    assert nbdist.last_run().latest("total") == {0: 6, 1: 6}
