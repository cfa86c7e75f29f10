"""Starts and uses clusters on hosts that share no directory with the kernel."""

import ast
import os
import socket
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import zmq
from support import Kernel, assert_healthy, get_failures, run_script, split_lines_by_rank
from testbed import assert_no_leaks, inject_host_fault, run_on_host

import nbdist
from nbdist.protocol.hosts import Heartbeat, RankExit, RemoteRankArguments

pytestmark = pytest.mark.hosts


@pytest.fixture(scope="module")
def cluster():
    with assert_no_leaks(), nbdist.Cluster(hosts="a:2,b:1") as cluster:
        yield cluster


def test_rank_placement_and_status(cluster):
    def get_placement():
        names = "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR"
        placement = socket.gethostname(), nbdist.local_rank(), nbdist.local_size()
        return *placement, " ".join(map(os.environ.get, names))

    assert cluster.run(get_placement) == [
        ("a", 0, 2, "0 2 0 10.77.0.2"),
        ("a", 1, 2, "1 2 0 10.77.0.2"),
        ("b", 0, 1, "0 1 1 10.77.0.2"),
    ]
    assert [(r.host, r.state, r.memory > 1e7) for r in cluster.status()] == [
        (host, "idle", True) for host in "aab"
    ]


def test_horovod_cross_rank_and_cross_size(cluster):
    cluster.execute(
        "import nbdist.horovod as h; h.init(); placement = h.cross_rank(), h.cross_size()"
    )
    assert cluster.pull("placement") == [(0, 2), (0, 1), (1, 2)]


def test_allreduce_sends_one_copy_per_host(cluster):
    def count_sent_copies():
        def get_bytes_sent():
            nbdist.barrier()
            return psutil.net_io_counters(pernic=True)["eth0"].bytes_sent

        initial_bytes = get_bytes_sent()
        nbdist.allreduce([np.ones(10_000)] * 100)
        return round((get_bytes_sent() - initial_bytes) / 8e6)

    assert cluster.run(count_sent_copies) == [1, 1, 1]


def test_waiting_rank_does_not_spin(cluster):
    def measure_barrier_cpu_seconds():
        start_time = time.process_time()
        time.sleep(2 * (nbdist.rank() == 2))
        nbdist.barrier()
        return time.process_time() - start_time

    assert max(cluster.run(measure_barrier_cpu_seconds)) < 0.5


def test_deadlock_across_hosts_is_detected(cluster):
    with pytest.raises(nbdist.CellError, match=r"(?s)deadlocked.*rank 2 +waiting for rank 0"):
        cluster.options(timeout=20).execute("nbdist.recv((nbdist.rank() + 1) % 3)")
    assert_healthy(cluster)


def test_rank_holding_gil_stays_alive_and_reports_its_stack(cluster):
    cluster.execute_in_background(
        "import ctypes\nif nbdist.rank() == 2: [ctypes.PyDLL(None).sleep(s) for s in (4, 12)]\n"
        "nbdist.barrier()"
    )
    time.sleep(1)
    assert "line 2" in cluster.stacks()[2]
    cluster.wait()


def test_user_gloo_group_spans_hosts(cluster):
    cluster.execute("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo"); dist.all_reduce(x := torch.ones(1))
        dist.destroy_process_group()
    """)
    assert cluster.pull("x") == [3, 3, 3]


def test_all_controller_ports_require_curve(cluster):
    """Covers the heartbeat server's port and ipyparallel's."""
    [controller] = [p for p in psutil.Process().children() if "controller.py" in p.cmdline()[-1]]
    ports = [c.laddr.port for c in controller.net_connections() if c.status == "LISTEN"]
    assert len(ports) > 5
    for port in ports:
        with socket.create_connection(("127.0.0.1", port), 5) as connection:
            connection.sendall(b"\xff" + bytes(8) + b"\x7f\x03")
            assert connection.makefile("rb").read(17)[12:] == b"CURVE"


def test_heartbeat_server_ignores_client_without_password(cluster):
    [launcher] = [p for p in psutil.Process().children() if "mpiexec" in p.cmdline()[0]]
    _, arguments_json = ast.literal_eval(launcher.cmdline()[-1].rpartition("start_remote_rank")[2])
    arguments = RemoteRankArguments.from_json(arguments_json)
    with zmq.Context() as context, context.socket(zmq.DEALER) as connection:
        connection.curve_publickey, connection.curve_secretkey = zmq.curve_keypair()
        connection.curve_serverkey, connection.linger = arguments.server_public_key.encode(), 0
        connection.connect(f"tcp://127.0.0.1:{arguments.heartbeat_port}")
        connection.send_json(Heartbeat(0, "a", "wrong password", rank_exit=RankExit(1)))
        connection.send(b"[")
        assert not connection.poll(1500)
    assert_healthy(cluster)


def test_notebook_starts_cluster_from_hostfile(tmp_path):
    Path("my hosts").write_bytes(b"# two\r\na slots=2\r\n\r\nb\r\n")
    with assert_no_leaks(), Kernel(tmp_path) as kernel:
        kernel.run_checked('%distributed start --hosts "my hosts"')
        reply = kernel.run_checked("""
            %%distributed
            nbdist.start_run(comet=True); nbdist.register_logger_key("other", nbdist.rank())
            nbdist.log(total=nbdist.allreduce(1.0)); print(nbdist.local_size()); nbdist.end_run()
        """)
        assert split_lines_by_rank(reply.text) == {0: ["2"], 1: ["2"], 2: ["1"]}
        kernel.run_checked("import nbdist; run = nbdist.last_run()")
        logged_values = kernel.evaluate_expression(
            "run.latest('total'), sorted(run.logger_keys[2])"
        )
        assert logged_values == "{0: 3.0, 1: 3.0, 2: 3.0} ['comet', 'other']"
        code = "%%distributed\nprint('in', flush=True)\nwhile nbdist.rank(): pass\nnbdist.barrier()"
        assert kernel.interrupt_on_output("in", code).error == "Interrupt"
        kernel.assert_healthy(3)
        assert "MPI between 2 hosts" in kernel.run_checked("%distributed status").text


def test_open_mpi_runs_collectives_and_reports_failures(monkeypatch):
    monkeypatch.setenv("MPI4PY_LIBMPI", "libmpi.so.40")
    options = {"mpiexec": "mpiexec.openmpi", "mpi_args": "-x MPI4PY_LIBMPI"}
    with assert_no_leaks(), nbdist.Cluster(hosts="a:2,b:1", **options) as cluster:
        assert cluster.status()[2].mpi.startswith("Open MPI")
        assert cluster.run(lambda: nbdist.allreduce(np.ones(999_999))[-1]) == [3, 3, 3]
        failures = get_failures(cluster, "assert nbdist.rank() != 1; nbdist.barrier()")
        assert "rank 1 raised" in failures[2].message
        assert_healthy(cluster)


def test_script_under_mpiexec_logs_and_reports_failure():
    source = """
        import nbdist
        nbdist.log(total=nbdist.allreduce(nbdist.local_size()))
        assert nbdist.rank() != 1
        nbdist.barrier()
    """
    result = run_script(source, 3, hosts={"a": 2, "b": 1})
    assert (result.returncode != 0, result.stderr.count("rank 1 raised")) == (True, 2)
    assert nbdist.runs()[-1].latest("total") == {0: 5, 1: 5, 2: 5}


class TestFailedStart:
    """A failed start names the host and the cause, and leaks nothing."""

    @pytest.fixture(autouse=True)
    def _check_for_leaks(self):
        with assert_no_leaks():
            yield

    def test_unknown_host(self):
        with pytest.raises(nbdist.ClusterError, match="start: host nowhere cannot be reached"):
            nbdist.Cluster(hosts="a,nowhere")

    def test_disconnected_host(self):
        with (
            inject_host_fault("disconnect", "c"),
            pytest.raises(nbdist.ClusterError, match="start: host c cannot"),
        ):
            nbdist.Cluster(hosts="a,c")

    @pytest.fixture
    def unshared_directory(self):
        """A path that exists on the login node and, separately, on host a, but not on host b."""
        directory = Path(os.environ["TMPDIR"], "private")
        directory.mkdir()
        run_on_host("a", "mkdir", str(directory))
        yield directory
        for host in "ab":
            run_on_host(host, "rm", "-rf", str(directory))
        os.system(f"rm -r {directory}")

    def test_missing_working_directory(self, unshared_directory, monkeypatch):
        with monkeypatch.context() as patch:
            patch.chdir(unshared_directory)
            with pytest.raises(nbdist.ClusterError, match="on b: it lacks the kernel's working"):
                nbdist.Cluster(hosts="localhost,b")

    def test_missing_interpreter(self, unshared_directory, monkeypatch):
        (unshared_directory / "python").symlink_to(sys.executable)
        monkeypatch.setattr(sys, "executable", str(unshared_directory / "python"))
        with pytest.raises(nbdist.ClusterError, match="on b: it has no interpreter"):
            nbdist.Cluster(hosts="localhost,b")

    @pytest.mark.parametrize(
        "modification_command", ["echo >> engine/main.py", "rm engine/remote.py"]
    )
    def test_different_nbdist_version(self, unshared_directory, monkeypatch, modification_command):
        """The sitecustomize hook gives the modified copy precedence over the editable install."""
        source = Path(nbdist.__file__).parent
        hook = "import sys; sys.meta_path[:] = [m for m in sys.meta_path if isinstance(m, type)]"
        run_on_host("b", "sh", "-c", f"""
            mkdir {unshared_directory}; cd {unshared_directory}; echo '{hook}' > sitecustomize.py
            cp -r {source} .; cd nbdist; {modification_command}
        """)  # fmt: skip
        monkeypatch.syspath_prepend(unshared_directory)
        monkeypatch.setenv("PYTHONPATH", str(unshared_directory))
        with pytest.raises(nbdist.ClusterError, match=r"start: [^;]* on b: .*different version"):
            nbdist.Cluster(hosts="a,b")
