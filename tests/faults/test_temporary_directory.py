"""A running cluster whose temporary directory is cleaned or fills up."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import filter_alive, get_failures, wait_until

import nbdist
from nbdist.engine.process_tree import list_process_trees


def clean_directories(cluster):
    """Removes the cluster's directory, and on other hosts those of the rank monitors."""
    directory = cluster._service.supervisor.processes.directory
    cluster.execute(
        "import shutil\nshutil.rmtree(get_ipython().profile_dir.location, ignore_errors=True)"
    )
    shutil.rmtree(directory, ignore_errors=True)
    return directory


def test_cluster_works_after_cleanup(private_cluster, capsys):
    array = np.arange(3_000_000)
    directory = clean_directories(private_cluster)
    private_cluster.push(array=array)
    clean_directories(private_cluster)
    assert np.array_equal(private_cluster.pull("array", rank=1), array)
    clean_directories(private_cluster)
    assert [status.state for status in private_cluster.status()] == ["idle", "idle"]

    code = "import ctypes\nif nbdist.rank(): ctypes.string_at(0)\nnbdist.barrier()"
    failures = get_failures(private_cluster.options(timeout=30), code)
    assert "signal 11" in failures[1].message
    assert "string_at" in failures[1].traceback
    assert "rank 1" in failures[0].message

    processes = list_process_trees(private_cluster._service.supervisor.processes._children.values())
    shutil.rmtree(directory, ignore_errors=True)
    capsys.readouterr()
    private_cluster.stop()
    assert capsys.readouterr().err == ""
    assert filter_alive(processes) == []
    assert not directory.exists()


@pytest.mark.slow
def test_stack_of_rank_holding_gil_is_read_after_cleanup(private_cluster):
    clean_directories(private_cluster)
    private_cluster.options(ranks=[1]).execute_in_background(
        "import ctypes\ndef hold_gil(): ctypes.PyDLL(None).sleep(2)\nwhile True: hold_gil()"
    )
    wait_until(lambda: "hold_gil" in private_cluster.stacks().get(1, ""))


@pytest.mark.slow
def test_rank_exit_is_detected_with_full_directory():
    if subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs a mount namespace")
    Path("scratch").mkdir()
    Path("driver.py").write_text(
        "import nbdist, subprocess\n"
        "with nbdist.Cluster(2) as cluster:\n"
        "    subprocess.run('cat /dev/zero > scratch/filler', shell=True)\n"
        "    cluster.options(timeout=30).execute('import os; nbdist.rank() and os._exit(3)')\n"
    )
    script = 'mount -t tmpfs -o size=1m tmpfs scratch && TMPDIR=$PWD/scratch "$0" driver.py'
    command = ["unshare", "-rm", "sh", "-c", script, sys.executable]
    stderr = subprocess.run(command, capture_output=True, text=True, timeout=100).stderr
    assert "No space left" in stderr
    assert f"{nbdist.CellError.__name__}: " in stderr
    assert "exited with status 3" in stderr
