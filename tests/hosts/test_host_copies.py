"""Hosts whose files differ from the kernel's, or that have several names."""

import importlib
import os
import sys
from pathlib import Path

import pytest
from testbed import assert_no_leaks, run_on_host

import nbdist
from nbdist.supervisor.launchers import host_names

pytestmark = pytest.mark.hosts


@pytest.fixture(scope="module")
def cluster():
    with nbdist.Cluster(hosts="a,b,10.77.0.2") as cluster:
        yield cluster


@pytest.fixture
def unshared_directory(request):
    """Each host has its own file system there."""
    directory = Path(os.environ["TMPDIR"], request.node.name)
    directory.mkdir()
    return directory


def write_on_host(host, path, text):
    run_on_host(host, "sh", "-c", 'mkdir -p "${0%/*}" && printf %s "$1" >"$0"', path, text)


def test_name_and_address_are_one_host(cluster):
    assert cluster.settings.hosts == {"a": 2, "b": 1}
    assert cluster.run(nbdist.local_rank) == [0, 1, 0]


def test_aliases_without_a_common_address_are_rejected(monkeypatch):
    monkeypatch.setattr(host_names, "resolve_addresses", lambda _: [])
    with assert_no_leaks(), pytest.raises(nbdist.ClusterError, match="are one machine, a"):
        nbdist.Cluster(hosts="a,b,10.77.0.2")


def test_variables_reach_ranks_of_open_mpi(monkeypatch):
    monkeypatch.setenv("MPI4PY_LIBMPI", "libmpi.so.40")
    monkeypatch.setenv("EARLY", "1")
    options = {"mpiexec": "mpiexec.openmpi", "mpi_args": "-x MPI4PY_LIBMPI"}
    with nbdist.Cluster(hosts="a,b", **options) as cluster:
        monkeypatch.setenv("LATE", "2")
        assert cluster.run(lambda: (os.getenv("EARLY"), os.getenv("LATE"))) == [("1", "2")] * 2
        monkeypatch.delenv("EARLY")
        assert cluster.run(os.getenv, "EARLY") == [None, None]


def test_missing_working_directory_is_named(cluster, unshared_directory, monkeypatch):
    cluster.execute("value = 1")
    run_on_host("a", "mkdir", unshared_directory)
    monkeypatch.chdir(unshared_directory)
    with pytest.raises(nbdist.CellError, match="host b lacks the kernel's working directory"):
        cluster.execute("pass")
    assert cluster.pull("value") == [1, 1, 1]
    run_on_host("b", "mkdir", unshared_directory)
    assert cluster.run(os.getcwd) == [str(unshared_directory)] * 3


def test_different_copies_are_named(cluster, unshared_directory, monkeypatch, capsys):
    monkeypatch.syspath_prepend(unshared_directory)
    path = unshared_directory / "copied.py"
    path.write_text("version = 22")
    write_on_host("a", path, "version = 22")
    write_on_host("b", path, "version = 1")
    for _ in range(2):
        cluster.execute("import copied")
        output = "".join(capsys.readouterr())
        assert "Host b runs a different copy of the module copied" in output
        assert "Host a" not in output

    write_on_host("b", path, "version = 22")
    importlib.reload(importlib.import_module("copied"))
    del sys.modules["copied"]
    cluster.execute("assert copied.version == 22")
    assert "Host" not in "".join(capsys.readouterr())

    write_on_host("b", unshared_directory / "torch.py", "__version__ = '1.0'")
    cluster.options(ranks=[2]).execute("import torch")
    assert "Host b has a different torch" in "".join(capsys.readouterr())
