"""The default numbers of ranks and threads, and the search for mpiexec."""

import sysconfig

import pynvml
import pytest

from nbdist import ClusterError
from nbdist.supervisor.launchers import settings
from nbdist.supervisor.launchers.settings import Settings
from nbdist.system.cpus import read_cgroup_quotas


@pytest.mark.parametrize(
    ("proc_cgroup", "files", "expected_quotas"),
    [
        ("0::/", {"cpu.max": "100000 100000\n"}, [1]),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, [3]),
        ("0::/", {}, []),
        (
            "5:memory:/x\n3:cpu,cpuacct:/docker/x",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "50000\n",
                "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
            },
            [1],
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_cgroup_quotas_are_parsed(tmp_path, proc_cgroup, files, expected_quotas):
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": proc_cgroup, **tree}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(read_cgroup_quotas(tmp_path)) == expected_quotas


@pytest.mark.parametrize(("cpu_count", "expected_size"), [(1, 2), (5, 5), (64, 8)])
def test_default_size_without_gpus_is_clamped_cpu_count(monkeypatch, cpu_count, expected_size):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(settings, "count_usable_cpus", lambda: cpu_count)
    assert Settings.from_options().size == expected_size


@pytest.mark.parametrize(
    ("visible_devices", "expected_size"),
    [(None, 3), ("2", 1), ("0, 2", 2), ("0,-1,1", 1), ("GPU-a", 1), ("", 6)],
)
def test_default_size_is_visible_gpu_count(monkeypatch, visible_devices, expected_size):
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: 3)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", int)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUUID", "GPU-{}".format)
    monkeypatch.setattr(settings, "count_usable_cpus", lambda: 6)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible_devices is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    assert Settings.from_options().size == expected_size


@pytest.mark.parametrize(
    ("n", "omp_num_threads", "threads", "expected"),
    [(2, None, None, "4"), (16, None, None, "1"), (2, "3", None, "3"), (2, "3", 5, "5")],
)
def test_thread_count_precedence(monkeypatch, n, omp_num_threads, threads, expected):
    monkeypatch.setattr(settings, "count_usable_cpus", lambda: 8)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if omp_num_threads:
        monkeypatch.setenv("OMP_NUM_THREADS", omp_num_threads)
    assert Settings.from_options(n, threads).build_environment()["OMP_NUM_THREADS"] == expected


@pytest.mark.parametrize("n", [0, -1, 100_000])
def test_out_of_range_size_is_rejected(n):
    with pytest.raises(ValueError, match="from 1 to 256"):
        Settings.from_options(n)


def test_missing_mpi_error_gives_install_command(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    with pytest.raises(ClusterError, match="-m pip install mpich"):
        Settings.from_options(2)
