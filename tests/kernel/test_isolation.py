"""Cleanup of a cluster's processes and files, and its isolation from other clusters and users."""

import glob
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from support import Kernel, filter_alive, split_lines_by_rank, wait_until

OPEN_MPI = shutil.which("mpiexec.openmpi"), next(iter(glob.glob("/usr/lib/*/libmpi.so.40")), None)
needs_open_mpi = pytest.mark.skipif(not all(OPEN_MPI), reason="needs Debian's openmpi-bin")


def get_cluster_directory(kernel):
    return Path(
        kernel.evaluate_expression(
            "nbdist.current_cluster()._service.supervisor.processes.directory"
        )
    )


def list_shared_memory_files(processes):
    paths = {region.path for process in processes for region in process.memory_maps()}
    return {path for path in paths if path.startswith("/dev/shm/")}


@pytest.mark.parametrize("is_blocked", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize(
    "exit_method",
    ["kill", *(pytest.param(name, marks=pytest.mark.slow) for name in ("restart", "shut down"))],
)
def test_no_process_or_file_outlives_kernel(private_kernel, exit_method, is_blocked):
    private_kernel.run_checked("%distributed start -n 3")
    directory = get_cluster_directory(private_kernel)
    if is_blocked:
        private_kernel.client.execute(
            "%%distributed\nfrom mpi4py import MPI\nopen(str(nbdist.rank()), 'w').close()\n"
            "nbdist.barrier() if nbdist.rank() else MPI.COMM_WORLD.Barrier()"
        )
        wait_until(lambda: len(list(private_kernel.directory.glob("[012]"))) == 3)
    processes = private_kernel.process.children(recursive=True)
    segments = list_shared_memory_files(processes)
    assert len(processes) == 8
    {
        "kill": private_kernel.process.kill,
        "restart": private_kernel.manager.restart_kernel,
        "shut down": private_kernel.manager.shutdown_kernel,
    }[exit_method]()
    wait_until(lambda: not filter_alive(processes) and not directory.exists())
    assert list(filter(os.path.exists, segments)) == []


@pytest.mark.slow
def test_concurrently_started_clusters_are_isolated(tmp_path):
    def run_notebook(number):
        with Kernel(tmp_path) as kernel:
            kernel.run_checked("%distributed start -n 2")
            code = f"%%distributed\n{{nbdist.allreduce({number}) for _ in range(5000)}}"
            return split_lines_by_rank(kernel.run_checked(code).text)

    with ThreadPoolExecutor(2) as executor:
        results = list(executor.map(run_notebook, [1, 10]))
    assert results == [{0: ["{2}"], 1: ["{2}"]}, {0: ["{20}"], 1: ["{20}"]}]


@pytest.mark.slow
def test_user_gloo_group_listens_only_on_loopback(private_kernel):
    private_kernel.run_checked("%distributed start -n 2")
    for _ in range(2):
        reply = private_kernel.run_checked("""
            %%distributed
            import torch, torch.distributed as dist
            dist.init_process_group("gloo")
            dist.all_reduce(x := torch.ones(1))
            x.item()
        """)
        assert str(split_lines_by_rank(reply.text)).count("2.0") == 2
        processes = private_kernel.process.children(recursive=True)
        listeners = [c for p in processes for c in p.net_connections() if c.status == "LISTEN"]
        assert {connection.laddr.ip for connection in listeners} == {"127.0.0.1"}
        private_kernel.run_checked("%%distributed\ndist.destroy_process_group()\nnbdist.barrier()")


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as another user")
@pytest.mark.slow
def test_other_user_cannot_access_cluster(private_kernel):
    private_kernel.run_checked("%distributed start -n 2")
    directory = get_cluster_directory(private_kernel)
    rank = psutil.Process(
        int(private_kernel.evaluate_expression("nbdist.current_cluster().status()[0].pid"))
    )
    memfd_paths = [
        path
        for path in Path(f"/proc/{rank.pid}/fd").iterdir()
        if "memfd:nbdist" in str(path.resolve())
    ]
    assert memfd_paths

    def is_accessible_to_other_user(path):
        return (
            subprocess.run(
                ["test", "-r", path, "-o", "-w", path], user="nobody", group=65534, extra_groups=[]
            ).returncode
            == 0
        )

    assert is_accessible_to_other_user("/etc/passwd")
    assert (
        list(filter(is_accessible_to_other_user, [directory, *directory.rglob("*"), *memfd_paths]))
        == []
    )
    key = (directory / "security/ipcontroller-engine.json").read_text().split('"key": "')[1][:30]
    commands = [" ".join(p.cmdline()) for p in private_kernel.process.children(recursive=True)]
    assert [command for command in commands if key in command] == []


@pytest.mark.parametrize("mpi", ["MPICH", pytest.param("Open MPI", marks=needs_open_mpi)])
@pytest.mark.slow
def test_oversubscribed_cluster_starts_after_kernel_initializes_mpi(tmp_path, mpi):
    size = min(os.cpu_count() + 1, 9)
    variables = {"MPI4PY_LIBMPI": OPEN_MPI[1]} if mpi == "Open MPI" else {}
    launcher_option = f"--mpiexec {OPEN_MPI[0]}" if variables else ""
    with Kernel(tmp_path, UCX_TLS="self,sm", OMPI_MCA_btl="self,vader", **variables) as kernel:
        kernel.run_checked("from mpi4py import MPI")
        kernel.run_checked(f"%distributed start -n {size} {launcher_option}")
        kernel.assert_healthy(size)
        kernel.run_checked(f"""
            %%distributed
            import numpy as np
            from mpi4py import MPI
            assert MPI.get_vendor()[0] == {mpi!r}
            MPI.COMM_WORLD.Dup().Allreduce(MPI.IN_PLACE, x := np.ones(100_000))
            assert x[-1] == {size}
        """)
        launcher_process = (
            psutil.Process(
                int(kernel.evaluate_expression("nbdist.current_cluster().status()[0].pid"))
            )
            .parent()
            .parent()
        )
        processes = [launcher_process, *launcher_process.children(recursive=True)]
        segments = list_shared_memory_files(processes)
        reply = kernel.run(
            "%%distributed\nimport os\nif nbdist.rank(): os._exit(1)\nnbdist.barrier()"
        )
        assert "Released rank 0" in reply.traceback
        kernel.run_checked("%distributed pull x@0\n%distributed stop")
        assert (filter_alive(processes), list(filter(os.path.exists, segments))) == ([], [])


@needs_open_mpi
@pytest.mark.slow
def test_mismatched_launcher_is_reported(private_kernel):
    reply = private_kernel.run(f"%distributed start -n 2 --mpiexec {OPEN_MPI[0]}")
    assert "The launcher does not match mpi4py's MPI library" in reply.traceback
    assert private_kernel.process.children() == []
