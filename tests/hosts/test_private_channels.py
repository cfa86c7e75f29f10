"""Secrets bypass the launcher, and a rank unpickles only what the cluster's key authenticates."""

import os
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from support import assert_healthy, get_failures
from testbed import assert_no_leaks, run_on_host

import nbdist

pytestmark = pytest.mark.hosts

LAUNCH_OPTIONS = {
    "mpich": {"hosts": "a,b"},
    "open-mpi": {"hosts": "a,b", "mpiexec": "mpiexec.openmpi", "mpi_args": "-x MPI4PY_LIBMPI"},
    "slurm": {"launcher": "slurm", "n": 2, "nodes": 2},
}
# Rank 0 changes its outgoing messages after it has signed them, as a faulty network would.
CORRUPTION_CODE = """
import os
from nbdist.collectives.world import get_world

network = get_world().host.remote_tracker.network

def start_corrupted_requests(message, mpi_call, parts, **address):
    if mpi_call.__name__ == "Isend":
        parts = [bytes(part).replace(b"intact", b"broken") for part in parts]
    type(network)._start_requests(network, message, mpi_call, parts, **address)

class Sentinel:
    def __reduce__(self):
        return os.makedirs, ("intact", 0o700, True)

if nbdist.rank() == 0:
    network._start_requests = start_corrupted_requests
"""


def list_processes_containing(text):
    """By the command line and the initial environment, on all hosts."""
    commands = []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            files = [Path(f"/proc/{process.pid}/{name}") for name in ("cmdline", "environ")]
            if any(text.encode() in file.read_bytes() for file in files):
                commands.append(process.cmdline())
    return commands


@pytest.mark.parametrize("launch", LAUNCH_OPTIONS)
def test_environment_bypasses_launcher_and_disk(monkeypatch, launch):
    marker = f"private-{os.urandom(8).hex()}"
    variables = {name: f"{marker}-{name}" for name in ("HF_TOKEN", "ANY_NAME", "NBDIST_PASSWORD")}
    variables["LD_LIBRARY_PATH"] = "/module/lib"
    if launch == "open-mpi":
        variables["MPI4PY_LIBMPI"] = "libmpi.so.40"
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with assert_no_leaks(), nbdist.Cluster(**LAUNCH_OPTIONS[launch]) as cluster:
        monkeypatch.setenv("LATE_TOKEN", variables.setdefault("LATE_TOKEN", f"{marker}-late"))
        for environment in cluster.run(lambda: dict(os.environ)):
            assert variables.items() <= environment.items()
        cluster.execute(f"password = '{marker}'")
        assert list_processes_containing("/module/lib")
        assert not list_processes_containing(marker)
        search = f"grep -rlsD skip {marker} {os.environ['TMPDIR']}; true"
        assert [os.popen(search).read(), run_on_host("b", "sh", "-c", search)] == ["", ""]


@pytest.fixture(scope="module")
def corrupting_cluster():
    with nbdist.Cluster(hosts="a,b") as cluster:
        cluster.execute(CORRUPTION_CODE)
        yield cluster


@pytest.mark.parametrize(
    "code",
    [
        "nbdist.broadcast_object(Sentinel())",
        "nbdist.allgather_object([bytes(5_000), Sentinel()][: 2 - nbdist.rank()])",
        "nbdist.broadcast_object([bytes(500_000), Sentinel()])",
        "nbdist.recv(0) if nbdist.rank() else nbdist.send({'intact': 1}, 1)",
        "import torch.distributed as dist; nbdist.torch.init()\n"
        "dist.broadcast_object_list([bytes(5_000), Sentinel()], 0)",
    ],
    ids=["header", "body", "deferred-body", "send", "torch"],
)
def test_corrupted_pickle_is_rejected(corrupting_cluster, code):
    failures = get_failures(corrupting_cluster, code)
    assert "from rank 0 failed authentication" in failures[1].message
    assert not Path("broken").exists()
    assert_healthy(corrupting_cluster)


def test_corrupted_push_is_rejected(corrupting_cluster):
    with pytest.raises(nbdist.NbdistError, match="from rank 0 failed authentication"):
        corrupting_cluster.push(pushed=[bytes(500_000), "intact"])
    assert_healthy(corrupting_cluster)
