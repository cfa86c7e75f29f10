"""Starts on other hosts that depend on the state of the kernel's host."""

import numpy as np
import pytest
from testbed import assert_no_leaks

import nbdist

pytestmark = pytest.mark.hosts


@pytest.mark.parametrize("hosts", ["localhost,a", "a,b"])
def test_large_variables_of_local_ranks_are_kept_on_other_hosts(hosts):
    with nbdist.Cluster(2) as cluster:
        cluster.execute("import numpy as np; values = np.full(100_000, nbdist.rank())")
        cluster.restart(keep=["values"], hosts=hosts)
        np.testing.assert_array_equal(cluster.pull("values"), [[0] * 100_000, [1] * 100_000])


def test_deleted_working_directory_is_named(tmp_path, monkeypatch):
    (directory := tmp_path / "deleted").mkdir()
    monkeypatch.chdir(directory)
    directory.rmdir()
    with assert_no_leaks(), pytest.raises(nbdist.ClusterError, match="directory has been deleted"):
        nbdist.Cluster(hosts="a,b")
