"""An exception in nbdist's own threads and callbacks never leaves a cell waiting."""

import sysconfig
from contextlib import suppress
from types import MappingProxyType

import pytest
from support import assert_healthy, get_failures

import nbdist
from nbdist.protocol import jobs
from nbdist.supervisor import deadlock
from nbdist.tracking.collector import RunCollector
from nbdist.tracking.lifecycle import flush_runs
from nbdist.tracking.store import load_run


def test_sparse_parameter_is_recorded_as_text(two_rank_cluster):
    two_rank_cluster.execute(
        "import torch\nnbdist.start_run().params['x'] = torch.eye(2).to_sparse()\nnbdist.log(y=1)"
    )
    assert "sparse_coo" in nbdist.last_run().params["x"]
    assert nbdist.last_run().latest("y") == {0: 1, 1: 1}


def test_unreportable_run_fails_cell_until_it_is_repaired(two_rank_cluster):
    two_rank_cluster.execute("run = nbdist.start_run()")
    failures = get_failures(two_rank_cluster, "run.params = 5")
    assert "not iterable" in failures[0].message
    with pytest.raises(nbdist.CellError, match="not iterable"):
        two_rank_cluster.execute("x = 7")
    assert two_rank_cluster.pull("x", rank=0) == 7
    with suppress(nbdist.CellError):  # a periodic report may precede the assignment
        two_rank_cluster.execute("run.params = {}")
    two_rank_cluster.execute("nbdist.log(y=1)")
    assert nbdist.last_run().latest("y") == {0: 1, 1: 1}


def test_error_in_kernel_callback_fails_cell(two_rank_cluster, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(RunCollector, "_merge_delta", lambda *_: 1 / 0)
        assert "ZeroDivisionError" in get_failures(two_rank_cluster, "nbdist.log(y=1)")[0].message
    assert_healthy(two_rank_cluster)


@pytest.mark.parametrize("message_type", ["JobRequest", "JobResult"])
def test_undecodable_message_fails_cell(two_rank_cluster, monkeypatch, message_type):
    """Only the receiver of `message_type` fails to unpickle it."""
    with monkeypatch.context() as patch:
        if message_type == "JobRequest":
            patch.setattr(jobs.JobRequest, "__reduce__", lambda _: (int, ("x",)))
        else:
            patch.setattr(jobs.JobResult, "__setstate__", lambda *_: int("x"), raising=False)
        assert "could not be unpickled" in get_failures(two_rank_cluster, "pass")[0].message
    assert_healthy(two_rank_cluster)


def test_points_survive_deleted_working_directory(two_rank_cluster, tmp_path, monkeypatch):
    (directory := tmp_path / "deleted").mkdir()
    monkeypatch.chdir(directory)
    directory.rmdir()
    two_rank_cluster.execute("nbdist.log(y=1)")
    monkeypatch.chdir(tmp_path)
    flush_runs()
    [path] = (tmp_path / ".nbdist" / "runs").glob("*.sqlite")
    assert load_run(path).latest("y") == {0: 1, 1: 1}


def test_rank_without_descriptors_reports_errors_and_deadlocks(private_cluster):
    private_cluster.execute(
        "import resource; files, groups = [], [nbdist.new_group([0, 1]) for _ in 'ab']"
    )
    code = """
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
while True:
    files.append(open("/dev/null"))
"""
    assert "Too many open files" in get_failures(private_cluster, code)[1].message
    with pytest.raises(nbdist.CellError, match="deadlocked"):
        private_cluster.execute("nbdist.barrier(group=groups[nbdist.rank()])")
    private_cluster.execute("files.clear()")
    assert_healthy(private_cluster)


def test_executor_survives_failing_call_and_callback(two_rank_cluster):
    def run_calls():
        import sys
        import threading

        group, is_registered = nbdist.new_group([0, 1]), threading.Event()
        group.submit_call(is_registered.wait).add_done_callback(lambda: 1 / 0)
        is_registered.set()
        with pytest.raises(nbdist.NbdistError, match="SystemExit"):
            group.submit_call(sys.exit).wait()
        return nbdist.allreduce_async(1, group=group).wait()

    assert two_rank_cluster.run(run_calls) == [2, 2]


def start_package_thread(cluster, source):
    """On rank 0, runs the function `work(call)` of `source` as if a package had installed it."""
    cluster.execute(f"""
import functools, threading
package = {{"__name__": "package"}}
exec(compile({source!r}, {sysconfig.get_path("purelib")!r} + "/package.py", "exec"), package)
first, second = nbdist.new_group([0, 1]), nbdist.new_group([0, 1])
if nbdist.rank() == 0:
    call = functools.partial(nbdist.barrier, group=second)
    threading.Thread(target=package["work"], args=[call], daemon=True).start()
else:
    nbdist.barrier(group=second)
nbdist.barrier(group=first)
""")


@pytest.mark.parametrize(
    ("imports", "timeout_seconds"),
    [("time", 30), pytest.param("time, nbdist", 0, marks=pytest.mark.slow)],
)
def test_package_thread_that_makes_call_is_not_deadlock(
    two_rank_cluster, monkeypatch, imports, timeout_seconds
):
    monkeypatch.setattr(deadlock, "_PACKAGE_THREAD_TIMEOUT_SECONDS", timeout_seconds)
    start_package_thread(
        two_rank_cluster, f"import {imports}\ndef work(call): time.sleep(2.5); call()"
    )


@pytest.mark.slow
def test_unrelated_package_thread_does_not_hide_deadlock(private_cluster, monkeypatch):
    monkeypatch.setattr(deadlock, "_PACKAGE_THREAD_TIMEOUT_SECONDS", 1)
    with pytest.raises(nbdist.CellError, match="deadlocked"):
        start_package_thread(private_cluster, "import time\ndef work(call): time.sleep(999)")


def test_immutable_mapping_keeps_its_type(two_rank_cluster):
    def reduce_mappings():
        total = nbdist.allreduce(frozendict(b=1, a=MappingProxyType({"c": 2})))
        return type(total).__name__, type(total["a"]).__name__, list(total), total["a"]["c"]

    assert two_rank_cluster.run(reduce_mappings)[0] == ("frozendict", "mappingproxy", ["b", "a"], 4)
