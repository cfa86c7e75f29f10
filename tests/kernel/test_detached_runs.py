"""Runs on a detached cluster, across clients. The oracle is the store, which this process reads."""

import json
import os
import signal
import threading
import zipfile
from pathlib import Path

import pytest
from fake_comet import FakeCometServer
from support import Kernel, filter_alive, read_comet_archive, run_script, wait_until

import nbdist
from nbdist.comet.archives import has_messages
from nbdist.engine.process_tree import kill_processes, list_process_trees
from nbdist.tracking.store import load_run

pytestmark = [pytest.mark.usefixtures("cluster_registry"), pytest.mark.one_host]

START_LINE = "%distributed start -n 2 --name train --detach"
TRAINING_CELL = """%%distributed
import os, time
def wait_for_file(name):
    while not os.path.exists(name):
        time.sleep(0.01)
nbdist.log(loss=nbdist.rank())
print("waiting")
wait_for_file("continue")
nbdist.log(loss=10)
{}
wait_for_file("finish")
nbdist.log(loss=20)"""


def load_stored_runs(home=".nbdist"):
    return {(run := load_run(path)).name: run for path in Path(home, "runs").glob("[!.]*.sqlite")}


def get_values(run):
    return {key: run.series(*key)[1].tolist() for key in run.points}


def start_training(kernel, statement=""):
    kernel.client.execute(TRAINING_CELL.format(statement))
    while "waiting" not in kernel.client.get_iopub_msg(timeout=50)["content"].get("text", ""):
        pass


def kill_kernel(kernel):
    kill_processes(list_process_trees([kernel.process]))
    wait_until(lambda: not filter_alive([kernel.process]))
    wait_until(lambda: not nbdist.list_clusters()[0].has_client)


def test_client_sees_what_an_ordinary_cluster_gives(monkeypatch):
    cluster = nbdist.Cluster(2, name="train", detached=True)
    monkeypatch.setenv("NBDIST_HOME", "home")
    monkeypatch.setenv("MY_API_KEY", secret := "x81kq0zt55mw")
    with pytest.raises(nbdist.CellError):
        cluster.options(name="cell").execute(f"nbdist.log(x=nbdist.rank()); 1 / 0  # {secret}")
    for run in nbdist.last_run(), load_stored_runs("home")["cell"]:
        assert (run.status, get_values(run)) == ("failed", {("x", 0): [0], ("x", 1): [1]})
        assert (run.world_size, sorted(run.activity)) == (2, [0, 1])
        assert run.source.endswith("# <hidden>")

    run = nbdist.start_run("kernel", params={"lr": 1})
    nbdist.log(x=1)
    cluster.execute("nbdist.log(x=2); nbdist.last_run().params['ranks'] = 2")
    nbdist.log(x=3)
    run.name, run.params["lr"] = "renamed", 3
    cluster.execute("nbdist.log(x=4); nbdist.register_logger_key('other', nbdist.rank())")
    nbdist.end_run()
    assert nbdist.runs()[-1] is nbdist.last_run() is run
    for copy in run, load_stored_runs("home")["renamed"]:
        assert get_values(copy) == {("x", 0): [1, 2, 3, 4], ("x", 1): [2, 4]}
        assert copy.series("x")[0].tolist() == [0, 1, 2, 3]
        assert (copy.status, copy.params) == ("finished", {"lr": 3, "ranks": 2})
        assert copy.logger_keys == {0: {"other": "0"}, 1: {"other": "1"}}

    cluster.execute("nbdist.start_run('ranks'); nbdist.log(y=1)")
    abandoned_run = nbdist.last_run()
    cluster._ranks.service.detach()
    cluster = nbdist.attach_cluster("train")
    cluster.execute("nbdist.log(y=2)")
    run = nbdist.last_run()
    assert (run.name, run.status, run.series("y", 1)[1].tolist()) == ("ranks", "running", [1, 2])

    nbdist.start_run("outlasts the ranks")
    assert run.status == load_stored_runs("home")["ranks"].status == "finished"
    wait_until(lambda: abandoned_run.status == "finished")
    assert get_values(abandoned_run) == get_values(run)
    cluster.execute("nbdist.log(z=1)")
    cluster.stop()
    nbdist.log(z=2)
    nbdist.end_run()
    run = load_stored_runs("home")["outlasts the ranks"]
    assert (run.status, get_values(run)) == ("finished", {("z", 0): [1, 2], ("z", 1): [1]})


@pytest.mark.slow
def test_kernel_run_and_its_upload_outlive_the_kernel(tmp_path):
    with Kernel(tmp_path) as kernel:
        kernel.run_checked(START_LINE)
        kernel.run_checked("""
            run = nbdist.start_run("first", comet=True)
            nbdist.log(kernel=1)
            nbdist.comet.experiment().add_tag("early")
        """)
        key = kernel.evaluate_expression("run.logger_keys[0]['comet']")
        start_training(kernel)
        kill_kernel(kernel)
    Path("continue").touch()
    wait_until(lambda: get_values(load_stored_runs()["first"]).get(("loss", 1)) == [1, 10])
    assert load_stored_runs()["first"].status == "running"

    (other_directory := tmp_path / "other").mkdir()
    with Kernel(other_directory) as kernel:
        kernel.run_checked("%distributed attach")
        assert kernel.evaluate_expression("nbdist.last_run().series('loss', 1)[1]") == "[ 1. 10.]"
        Path("finish").touch()
        kernel.run_checked("%distributed wait")
        reply = kernel.run_checked("nbdist.log(kernel=2); nbdist.end_run()")
        assert "comet upload" in reply.text
    run = load_stored_runs()["first"]
    expected = {("kernel", 0): [1, 2], ("loss", 0): [0, 10, 20], ("loss", 1): [1, 10, 20]}
    assert (run.status, get_values(run)) == ("finished", expected)
    assert read_comet_archive(tmp_path, key)[0] == {
        f"{name}/rank{rank}": list(enumerate(values)) for (name, rank), values in expected.items()
    }
    [archive_path] = tmp_path.glob(".cometml-runs/*.zip")
    assert f"comet upload {archive_path}" in reply.text
    with zipfile.ZipFile(archive_path) as archive:
        assert json.loads(archive.read("experiment.json"))["tags"] == ["early"]


@pytest.mark.slow
def test_run_all_neither_ends_nor_joins_the_running_job_run(tmp_path):
    with Kernel(tmp_path) as kernel:
        kernel.run_checked(START_LINE)
        kernel.run_checked("nbdist.start_run('first')")
        start_training(kernel)
        kill_kernel(kernel)
    with Kernel(tmp_path) as kernel:
        kernel.run_checked(START_LINE)
        kernel.run_checked("nbdist.start_run('second'); nbdist.log(loss=5)")
        assert kernel.run(TRAINING_CELL.format("")).error
        Path("continue").touch()
        wait_until(lambda: get_values(load_stored_runs()["first"]).get(("loss", 1)) == [1, 10])
        assert load_stored_runs()["first"].status == "running"
        Path("finish").touch()
        kernel.run_checked("%distributed wait")
        reply = kernel.run_checked("%%distributed\nnbdist.log(loss=6)")
        assert any("second\n  loss: [0] 6  [1] 6" in text for text in reply.displays)
        kernel.run_checked("nbdist.end_run()")
    assert {name: (run.status, get_values(run)) for name, run in load_stored_runs().items()} == {
        "first": ("finished", {("loss", 0): [0, 10, 20], ("loss", 1): [1, 10, 20]}),
        "second": ("finished", {("loss", 0): [5, 6], ("loss", 1): [6]}),
    }


@pytest.mark.slow
def test_calls_to_a_dead_kernel_experiment_are_uploaded(tmp_path):
    with Kernel(tmp_path) as kernel:
        kernel.run_checked(START_LINE)
        kernel.run_checked("import comet_ml\nexperiment = comet_ml.start(online=False)")
        key = kernel.evaluate_expression("experiment.get_key()")
        kernel.run_checked("%%distributed --push experiment\nexperiment.log_other('seen', 1)")
        assert kernel.evaluate_expression("experiment.get_other('seen')") in ("1", "[1]")
        start_training(kernel, "experiment.log_metric(f'x{nbdist.rank()}', 1, step=2)")
        kill_kernel(kernel)
    [empty_archive] = tmp_path.glob(".cometml-runs/*")  # of the killed kernel's SDK
    empty_archive.unlink()
    Path("continue").touch()
    Path("finish").touch()
    expected = {"x0": [(2, 1)], "x1": [(2, 1)]}
    wait_until(lambda: any(map(has_messages, tmp_path.glob(".cometml-runs/*"))), timeout=60)
    assert read_comet_archive(tmp_path, key)[0] == expected
    wait_until(lambda: nbdist.list_clusters()[0].state == "idle")
    with Kernel(tmp_path) as kernel:
        reply = kernel.run_checked(START_LINE)
    assert f"experiment {key} has disconnected" in reply.text
    assert "loss: [0] 20  [1] 20" in str(reply.messages)  # the image's text


@pytest.mark.slow
def test_statuses_after_a_script_exits_and_after_the_supervisor_dies(capsys, monkeypatch):
    result = run_script("""
        import nbdist
        cluster = nbdist.Cluster(2, name="train", detached=True)
        nbdist.start_run("script")
        cluster.execute("nbdist.log(x=1)")
        nbdist.log(x=2)
    """)
    assert result.returncode == 0, result.stderr
    run = load_stored_runs()["script"]
    assert (run.status, get_values(run)) == ("finished", {("x", 0): [1, 2], ("x", 1): [1]})

    cluster = nbdist.attach_cluster("train")
    assert nbdist.last_run().id == run.id
    Path("file").touch()
    with monkeypatch.context() as patch:
        patch.setenv("NBDIST_HOME", "file/home")
        cluster.options(name="unsaved").execute("nbdist.log(x=1)")
        assert "cannot save runs" in capsys.readouterr().err
        assert [run.name for run in nbdist.runs()] == ["unsaved"]

    run = nbdist.start_run("open")
    cluster.execute("nbdist.log(x=1)")
    os.kill(nbdist.list_clusters()[0].pid, signal.SIGKILL)
    wait_until(lambda: run.status == "killed")
    stored_run = load_stored_runs()["open"]
    assert (stored_run.status, get_values(stored_run)) == ("killed", get_values(run))
    cluster.stop()


@pytest.mark.slow
def test_online_experiment_gets_each_point_once_from_three_writers(monkeypatch):
    cluster = nbdist.Cluster(2, name="train", detached=True)
    with FakeCometServer() as server:
        monkeypatch.setenv("COMET_API_KEY", "x81kq0zt55mw")  # after the supervisor's start
        monkeypatch.setenv("COMET_URL_OVERRIDE", f"{server.url}clientlib/")
        key = nbdist.start_run(comet=True).logger_keys[0]["comet"]
        nbdist.log(x=1)
        cluster.execute("nbdist.log(x=2)")
        cluster.stop()
        nbdist.log(x=3)
        nbdist.end_run()
        expected = {"x/rank0": [(0, 1), (1, 2), (2, 3)], "x/rank1": [(0, 2)]}
        wait_until(lambda: {k: sorted(v) for k, v in server.metrics[key].items()} == expected)
        wait_until(lambda: all(t.name != "nbdist Comet" for t in threading.enumerate()))


@pytest.mark.slow
def test_mirror_replaces_the_points_of_a_restarted_job():
    cluster = nbdist.Cluster(1, name="train", detached=True)
    run = nbdist.start_run("restarted")
    cluster.options(max_restarts=1).execute_in_background(
        "import os, time\n"
        "nbdist.log(x=1 + os.path.exists('killed'), step=0)\n"
        "if not os.path.exists('killed'): time.sleep(100)"
    )
    wait_until(lambda: run.metrics)
    Path("killed").touch()
    os.kill(cluster.status()[0].pid, signal.SIGKILL)
    cluster.wait()
    nbdist.end_run()
    for copy in run, load_stored_runs()["restarted"]:
        assert (copy.status, get_values(copy)) == ("finished", {("x", 0): [2]})
    cluster.stop()
