"""Starts under unusual environments and resource limits."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import textwrap
import venv
from pathlib import Path

import psutil
import pytest
from support import filter_alive

import nbdist
from nbdist.supervisor.launchers import settings
from nbdist.system.cpus import read_cgroup_memory_limits

LAUNCHERS = [None, *(pytest.param(name, marks=pytest.mark.slow) for name in ("hydra", "openmpi"))]


def run_driver(source, *prefix, python=sys.executable):
    command = [*prefix, python, "-c", textwrap.dedent(source)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_ranks_get_any_environment(monkeypatch, tmp_path_factory, launcher):
    search_path = f"{sys.prefix}/bin:/usr/bin"
    mpiexec = launcher and shutil.which(f"mpiexec.{launcher}", path=search_path)
    if launcher == "openmpi":
        if not mpiexec:
            pytest.skip("needs Debian's openmpi-bin")
        monkeypatch.setenv("MPI4PY_LIBMPI", "libmpi.so.40")
    variables = {b"SERVICE_%d_PORT" % index: b"%d" % index for index in range(3000)}
    variables |= {b"HUGE": b"x" * 300_000, b"EMPTY": b"", b"odd name\xe9": bytes(range(1, 256))}
    monkeypatch.setenv("LD_LIBRARY_PATH", "/no/such/directory")
    for name, value in variables.items():
        monkeypatch.setenv(os.fsdecode(name), os.fsdecode(value))
    directory = tmp_path_factory.getbasetemp() / os.fsdecode(b"caf\xe9")
    directory.mkdir(exist_ok=True)
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    with nbdist.Cluster(2, mpiexec=mpiexec) as cluster:
        for environment in cluster.run(lambda: dict(os.environb)):
            assert variables.items() <= environment.items()
        # The dynamic loader reads it before any Python code runs.
        assert "LD_LIBRARY_PATH" in psutil.Process(cluster.status()[0].pid).environ()


def test_deleted_working_directory_is_named():
    source = """
        import os, nbdist
        os.mkdir("deleted"); os.chdir("deleted"); os.rmdir("../deleted")
        try: nbdist.Cluster(2)
        except nbdist.ClusterError as error: print(error)
    """
    assert "working directory has been deleted" in run_driver(source)


@pytest.fixture
def child_python(tmp_path):
    """The interpreter of a virtual environment that inherits this one's packages."""
    venv.create(tmp_path / "child", symlinks=True)
    [site_packages] = tmp_path.glob("child/lib/*/site-packages")
    parent = sysconfig.get_path("purelib")
    (site_packages / "parent.pth").write_text(f"import site; site.addsitedir({parent!r})")
    return tmp_path / "child/bin/python"


def test_script_inherits_mpi(child_python):
    source = "import nbdist; assert nbdist.allreduce(1) == 2"
    run_driver(source, Path(sys.prefix, "bin/mpiexec"), "-n", "2", python=child_python)


def test_virtual_environment_inherits_mpi(child_python):
    source = """
        import nbdist
        with nbdist.Cluster(2) as cluster:
            print(cluster.status()[0].mpi.split()[0], cluster.run(lambda: nbdist.allreduce(1)))
    """
    output = run_driver(source, "env", "PATH=/usr/bin", python=child_python)
    assert output == "MPICH [2, 2]\n"


@pytest.mark.parametrize(
    ("proc_cgroup", "files", "expected_size"),
    [
        ("0::/", {"memory.max": "max\n"}, 8),
        ("0::/", {"memory.max": f"{2**29}\n"}, 2),
        ("0::/a/b", {"a/b/memory.max": f"{2**40}", "a/memory.max": f"{2**32}"}, 5),
        ("4:memory:/docker/x", {"memory/memory.limit_in_bytes": f"{2**31}\n"}, 2),
        ("4:memory:/", {"memory/memory.limit_in_bytes": "9223372036854771712\n"}, 8),
    ],
)
def test_default_size_respects_memory_limit(
    tmp_path, monkeypatch, proc_cgroup, files, expected_size
):
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": proc_cgroup, **tree}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    limits = list(read_cgroup_memory_limits(tmp_path))
    monkeypatch.setattr(settings, "read_cgroup_memory_limits", lambda: limits)
    monkeypatch.setattr(settings, "count_usable_cpus", lambda: 64)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert settings.Settings.from_options().size == expected_size


def test_soft_descriptor_limit_is_raised_and_hard_limit_is_named():
    """The hard limit is the lowest that is accepted, so it must suffice for every process."""
    source = """
        import nbdist, psutil, resource
        from nbdist.system.descriptors import count_required_descriptors
        hard_limit = psutil.Process().num_fds() + count_required_descriptors(4)
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, hard_limit))
        with nbdist.Cluster(4) as cluster:
            print(cluster.run(lambda: nbdist.allreduce(1)))
        try:
            nbdist.Cluster(256)
        except nbdist.ClusterError as error:
            print(error, psutil.Process().children())
    """
    result, cause, remedy = run_driver(source).splitlines()
    assert result == "[4, 4, 4, 4]"
    assert "Too many open files" in cause
    assert remedy.endswith("`ulimit -n` before starting Jupyter. []")


def test_full_temporary_directory_is_named(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=8192)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(nbdist.ClusterError, match=r"(?s)No space left.*TMPDIR"):
        nbdist.Cluster(2)


def test_failed_start_kills_orphans_of_launcher():
    Path("launcher").write_text("#!/bin/sh\nsleep 100 &\necho $! > pid\nexit 3\n")
    Path("launcher").chmod(0o755)
    with pytest.raises(nbdist.ClusterError, match="exited with status 3"):
        nbdist.Cluster(2, mpiexec="./launcher")
    pid = int(Path("pid").read_text())
    assert filter_alive(p for p in psutil.process_iter() if p.pid == pid) == []
