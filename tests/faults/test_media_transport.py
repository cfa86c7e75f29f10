"""Media and artifacts on every path from a rank to the store."""

import random
import textwrap
import zlib
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import run_script, run_under_torchrun

import nbdist
from nbdist.tracking.store import get_run_path, load_run

ARTIFACT_BYTES = 20 << 20  # several chunks, and more than is sent without an acknowledgement
LOGGING_CODE = f"""
import os, pathlib, random, tempfile, nbdist
rank = int(os.environ.get("RANK") or nbdist.rank())
for step in range(3):
    nbdist.log(image=nbdist.Image([[rank, step]]), text=nbdist.Text(f"{{rank}} {{step}}"))
with tempfile.TemporaryDirectory() as directory:
    path = pathlib.Path(directory, "model.pt")
    path.write_bytes(random.Random(rank).randbytes({ARTIFACT_BYTES}))
    nbdist.log_artifact(path)
    path.write_text("equal on all ranks")
    nbdist.log_artifact(path, name="config")
"""


def assert_complete(run):
    for rank in range(2):
        images = [
            (step, np.asarray(value).tolist()) for step, value in run.get_media("image", rank)
        ]
        assert images == [(step, [[rank, step]]) for step in range(3)]
        assert run.read_media("text", rank, 2).text == f"{rank} 2"
    paths = run.artifact_paths
    assert list(paths) == ["config", "model.pt", "model.pt@rank1"]
    assert paths["config"].read_text() == "equal on all ranks"
    for rank, name in enumerate(["model.pt", "model.pt@rank1"]):
        expected = random.Random(rank).randbytes(ARTIFACT_BYTES)
        assert zlib.crc32(paths[name].read_bytes()) == zlib.crc32(expected)


def test_cluster_saves_a_run_of_only_media(two_rank_cluster):
    two_rank_cluster.execute(LOGGING_CODE + "assert nbdist.last_run().get_media('text', rank)")
    [run] = nbdist.runs()
    assert (run.status, run.metrics) == ("finished", [])
    assert_complete(run)
    assert_complete(load_run(get_run_path(run.id)))


def test_rank_text_loses_secret_that_only_kernel_knows(two_rank_cluster):
    run = nbdist.start_run(params={"api_key": "w8rr40tq1xzp"})
    two_rank_cluster.execute("nbdist.log(reply=nbdist.Text('it is ' + 'w8rr40tq1xzp'))")
    assert run.read_media("reply", 1, 0).text == "it is <hidden>"


@pytest.mark.slow
def test_memory_does_not_grow_with_logged_bytes(private_cluster):
    def read_peak_bytes():
        statuses = [Path(f"/proc/{process.pid}/status").read_text() for process in processes]
        return np.array([int(text.split("VmHWM:")[1].split()[0]) << 10 for text in statuses])

    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    initial_bytes = read_peak_bytes()
    private_cluster.options(ranks=[1]).execute("""
import os
with open("large", "wb") as file:
    file.truncate(500 << 20)
nbdist.log_artifact("large")
image = nbdist.Image(__import__("numpy").random.rand(1000, 1000, 3))
for _ in range(170):
    nbdist.log(image=image)
""")
    path = nbdist.last_run().artifact_paths["large"]
    assert path.stat().st_size == 500 << 20
    path.unlink()
    assert max(read_peak_bytes() - initial_bytes) < 250 << 20


@pytest.mark.slow
def test_restarted_job_replaces_repeated_steps(private_cluster):
    private_cluster.options(max_restarts=1).execute("""
import os, pathlib
from nbdist.tracking.attempts import capture_log_position
is_retry = os.path.exists("killed")
for step in range(3):
    nbdist.log(text=nbdist.Text(f"{step} {is_retry}"))
    capture_log_position()  # which sends the points
    nbdist.barrier()
    if (step, nbdist.rank(), is_retry) == (1, 1, False):
        pathlib.Path("killed").touch()
        os.kill(os.getpid(), 9)
""")
    for run in nbdist.last_run(), load_run(get_run_path(nbdist.last_run().id)):
        texts = [(step, value.text) for step, value in run.get_media("text", rank=1)]
        assert texts == [(step, f"{step} True") for step in range(3)]


@pytest.mark.slow
@pytest.mark.one_host
def test_detached_cluster_saves_files_of_ranks_and_of_a_departed_client(cluster_registry):
    source = f"""
        import nbdist, pathlib
        cluster = nbdist.Cluster(2, name="media", detached=True)
        run = nbdist.start_run()
        nbdist.log(client=nbdist.Text("before"))
        cluster.execute("pass")
        nbdist.log(client=nbdist.Text("after"))
        cluster.execute_in_background({LOGGING_CODE!r})
    """
    result = run_script(source)
    assert result.returncode == 0, result.stderr
    cluster = nbdist.attach_cluster("media")
    cluster.wait()
    mirror = nbdist.last_run()
    assert_complete(mirror)
    assert [value.text for _, value in mirror.get_media("client")] == ["before", "after"]
    run = nbdist.start_run()
    cluster.execute("pass")
    Path("large").write_bytes(bytes(ARTIFACT_BYTES))
    nbdist.log_artifact("large")
    assert run.artifact_paths["large"].stat().st_size == ARTIFACT_BYTES
    cluster.stop()
    nbdist.log(client=nbdist.Text("reclaimed"))
    nbdist.end_run()
    stored_run = load_run(get_run_path(run.id))
    assert stored_run.read_media("client", 0, 0).text == "reclaimed"
    assert list(stored_run.artifact_paths) == ["large"]
    assert_complete(load_run(get_run_path(mirror.id)))


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["mpiexec", "mpiexec with start_run", "torchrun"])
def test_script_ranks_need_no_common_directory(launcher):
    source = textwrap.dedent("""
        import os, nbdist
        directory = f"rank{os.environ.get('RANK') or nbdist.rank()}"
        os.mkdir(directory), os.chdir(directory)
    """)
    if "start_run" in launcher:
        source += f"run = nbdist.start_run(){LOGGING_CODE}nbdist.end_run()\n"
        source += "assert len(run.artifact_paths) == len(run.get_media('text', 1 - rank)) == 3"
    else:
        source += LOGGING_CODE
    result = run_under_torchrun(source) if launcher == "torchrun" else run_script(source, ranks=2)
    assert result.returncode == 0, result.stderr
    [path] = Path().rglob("*.sqlite")
    assert len(list(Path().glob("*/.nbdist"))) == 1
    assert_complete(load_run(path))
