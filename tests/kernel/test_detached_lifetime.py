"""Detached clusters in real kernels: what they survive, and the magics that find and end them."""

import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import Kernel, filter_alive, split_lines_by_rank, wait_until

import nbdist
from nbdist.engine.process_tree import kill_processes, list_process_trees

pytestmark = [pytest.mark.usefixtures("cluster_registry"), pytest.mark.one_host]

START_LINE = "%distributed start -n 2 --name Train --detach"
WAITING_CELL = """%%distributed
import os, time
print("waiting")
while not os.path.exists("continue"):
    time.sleep(0.01)
count += nbdist.allreduce(1)"""


def list_cluster_processes():
    [entry] = nbdist.list_clusters()
    return list_process_trees([psutil.Process(entry.pid)])


def run_command(*arguments):
    command = [sys.executable, "-m", "nbdist", *arguments]
    return subprocess.check_output(command, text=True)


def complete_line(kernel, line):
    return kernel.client.complete(line, reply=True, timeout=20)["content"]["matches"]


def restart_kernel(kernel):
    """Jupyter sends SIGINT first, which must not interrupt the cell."""
    kernel.manager.restart_kernel()


def kill_kernel_tree(kernel):
    kill_processes(list_process_trees([kernel.process]))


def hang_up_kernel_tree(kernel):
    for process in list_process_trees([kernel.process]):
        process.send_signal(signal.SIGHUP)


@pytest.mark.parametrize(
    "end_kernel",
    [
        restart_kernel,
        pytest.param(kill_kernel_tree, marks=pytest.mark.slow),
        pytest.param(hang_up_kernel_tree, marks=pytest.mark.slow),
    ],
)
def test_foreground_cell_and_variables_outlive_the_kernel(end_kernel, tmp_path):
    with Kernel(tmp_path) as kernel:
        assert "after 24 idle hours with no client" in kernel.run_checked(START_LINE).text
        kernel.run_checked("%%distributed\ncount = 10 * nbdist.rank()")
        kernel.client.execute(WAITING_CELL)
        while "waiting" not in kernel.client.get_iopub_msg(timeout=50)["content"].get("text", ""):
            pass
        processes = list_cluster_processes()
        end_kernel(kernel)
        wait_until(lambda: not filter_alive([kernel.process]))
    wait_until(lambda: [(e.state, e.has_client) for e in nbdist.list_clusters()] == [("busy", 0)])

    with Kernel(tmp_path) as kernel:
        assert "Attached to the cluster 'train' of 2 ranks" in kernel.run_checked(START_LINE).text
        Path("continue").touch()
        kernel.run_checked("%distributed wait")
        Path("continue").unlink()
        assert kernel.interrupt_on_output("waiting", WAITING_CELL).error == "Interrupt"
        counts = kernel.run_checked("%%distributed\ncount").text
        assert split_lines_by_rank(counts) == {0: ["2"], 1: ["12"]}
        assert "Stopped 2 ranks" in kernel.run_checked("%distributed stop").text
    assert not nbdist.list_clusters()
    wait_until(lambda: not filter_alive(processes))


@pytest.mark.slow
def test_magics_never_lose_variables_and_explain_each_state(private_kernel):
    kernel = private_kernel
    for line, expected_message in [
        ("start --detach", "--name NAME"),
        ("start --name a", "--detach"),
        ("start --idle-timeout 2", "--detach"),
        ("start --name 'my run' --detach", "name must be"),
        ("attach", "no detached cluster is running"),
        ("start --name a --detach --mpi-args --no-such-option", "'a' did not start: the launcher"),
    ]:
        reply = kernel.run(f"%distributed {line}")
        assert reply.error
        assert expected_message in reply.text + reply.traceback

    cluster = nbdist.Cluster(2, name="train", detached=True, idle_timeout=2)
    cluster.execute("x = nbdist.rank()")
    assert nbdist.attach_cluster().pull("x") == cluster.pull("x") == [0, 1]
    reply = kernel.run("%distributed start -n 3 --name train --detach --idle-timeout 5")
    assert "n=2, not 3; idle_timeout=2, not 5" in reply.traceback
    assert cluster.pull("x") == [0, 1]  # still this process's
    for command in "status", "stop":
        assert "Detached: train." in kernel.run_checked(f"%distributed {command}").text
    assert complete_line(kernel, "%distributed attach t") == ["train"]

    kernel.run_checked("%distributed start -n 1")
    assert "%distributed stop" in kernel.run("%distributed attach train").text
    kernel.run_checked("%distributed stop")
    kernel.run_checked("%distributed attach TRAIN")
    with pytest.raises(nbdist.ClusterError, match="taken over"):
        cluster.stop()
    assert "after 2 idle hours" in kernel.run_checked("%distributed status").text
    kernel.run_checked("%distributed restart -n 1 --keep x@1")
    assert "Already attached" in kernel.run_checked(START_LINE).text
    with nbdist.attach_cluster("train") as cluster:
        assert cluster.pull("x") == [1]
    assert "Attached to" in kernel.run_checked(START_LINE).text

    processes = list_cluster_processes()
    assert "train" in run_command("clusters")
    assert run_command("stop", "train") == "Stopped 'train'.\n"
    wait_until(lambda: not filter_alive(processes))
    assert "'train' was stopped on" in kernel.run("%%distributed\nx").traceback


@pytest.mark.slow
def test_supervisor_death_ends_the_ranks_and_is_reported(private_kernel):
    private_kernel.run_checked(START_LINE)
    processes = list_cluster_processes()
    processes[0].kill()
    wait_until(lambda: not filter_alive(processes))
    for cell in "%%distributed\n1", "%distributed attach":
        assert "its supervisor process died" in private_kernel.run(cell).traceback
    assert "This is a new cluster" in private_kernel.run_checked(START_LINE).text
    private_kernel.assert_healthy()


@pytest.mark.slow
def test_idle_timeout_reports_the_failure_that_no_client_saw(private_kernel):
    private_kernel.run_checked(f"{START_LINE} --idle-timeout 0.0005")
    private_kernel.run_checked(WAITING_CELL.replace("%%distributed", "%%distributed --background"))
    wait_until(lambda: nbdist.list_clusters()[0].state == "busy")
    processes = list_cluster_processes()
    kill_kernel_tree(private_kernel)
    Path("continue").touch()
    wait_until(lambda: not filter_alive(processes))
    with pytest.raises(nbdist.ClusterError, match=r"(?s)0.0005 idle hours.*'count' is not defined"):
        nbdist.attach_cluster("train")
