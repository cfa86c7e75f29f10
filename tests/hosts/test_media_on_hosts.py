"""Media and artifacts from hosts that cannot see the store."""

import os
import tempfile

import pytest

import nbdist

pytestmark = pytest.mark.hosts


def test_files_reach_a_store_that_only_the_kernel_sees(monkeypatch):
    with tempfile.TemporaryDirectory() as home, nbdist.Cluster(hosts="a,b") as cluster:
        monkeypatch.setenv("NBDIST_HOME", home)
        cluster.execute(f"""
import os, socket, tempfile
assert not os.path.exists({home!r})
nbdist.log(host=nbdist.Text(socket.gethostname()))
with tempfile.NamedTemporaryFile() as file:
    file.truncate((20 + nbdist.rank()) << 20)
    nbdist.log_artifact(file.name, name="data")
""")
        run = nbdist.last_run()
        assert [run.read_media("host", rank, 0).text for rank in range(2)] == ["a", "b"]
        assert list(map(os.path.getsize, run.artifact_paths.values())) == [20 << 20, 21 << 20]
