"""The run store."""

import gc
import pickle
import shutil
import sqlite3
import subprocess
import sys
import weakref
from array import array
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, Kernel, get_failures, run_script, wait_until

import nbdist
from nbdist.tracking import store
from nbdist.tracking.lifecycle import flush_runs
from nbdist.tracking.registry import registry
from nbdist.tracking.run import Run

PARAMS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
    max_leaves=5,
)


def reload_run(run):
    return store.load_run(store.get_run_path(run.id))


@given(st.lists(st.tuples(st.text(max_size=2), st.integers(0, 1), st.integers(1, 600))), PARAMS)
def test_incrementally_saved_run_round_trips(batches, params):
    run = Run(params={"p": params})
    file, random = store.RunFile(store.get_run_path(run.id)), np.random.default_rng(0)
    file.save_run(run)
    for name, rank, count in batches[:6]:
        run.append_points((name, rank), array("d", random.bytes(24 * count)))
        file.save_run(run)
    copy = pickle.loads(pickle.dumps(reload_run(run)))
    assert (copy.params, copy.metrics) == (run.params, run.metrics)
    assert {key: bytes(copy.points[key]) for key in copy.points} == {
        key: bytes(points) for key, points in run.points.items()
    }


@pytest.mark.parametrize("version", [1, 2])
def test_file_of_each_format_opens(version):
    store.get_runs_directory().mkdir(parents=True)
    with closing(sqlite3.connect(store.get_run_path("old"))) as database:
        database.executescript((ROOT / f"tests/ranks/store_format_{version}.sql").read_text())
    [run] = nbdist.runs()
    assert (run.name, run.status, run.world_size) == ("old", "finished", 2)
    assert run.params == {"lr": 0.5, "betas": (0.9, 0.99)}
    assert run.logger_keys == {0: {"other": "key0"}, 1: {"other": "key1"}}
    assert (run.activity[1].state, "start_run" in run.source) == ("finished", True)
    np.testing.assert_array_equal(run.series("loss", rank=1), [[0, 7], [1.5, np.inf]])


@pytest.mark.slow
def test_two_kernels_share_store_and_runs_outlive_them(tmp_path):
    with Kernel(tmp_path) as first, Kernel(tmp_path) as second:
        first.run_checked("%%distributed --no-plot --name first\nnbdist.log(x=nbdist.rank())")
        second.run_checked("nbdist.start_run('second'); nbdist.log(x=5)")
        assert first.evaluate_expression("[(run.name, run.status) for run in nbdist.runs()]") == (
            "[('first', 'finished'), ('second', 'running')]"
        )
        assert first.evaluate_expression("nbdist.last_run().name") == "first"
        second.process.kill()
        wait_until(lambda: nbdist.runs()[1].status == "killed")
    assert [run.latest("x") for run in nbdist.runs()] == [{0: 0, 1: 1}, {0: 5}]
    assert run_script("import nbdist; print(nbdist.last_run().name)").stdout == "second\n"


@pytest.mark.parametrize("start", [pytest.param("", marks=pytest.mark.slow), "nbdist.start_run()"])
@pytest.mark.parametrize(("ending", "status"), [("", "finished"), ("1 / r", "failed")])
def test_script_ranks_write_one_run(tmp_path, monkeypatch, start, ending, status):
    monkeypatch.setenv("NBDIST_HOME", str(tmp_path / "my home #1?"))
    source = "\n".join(
        [
            "import nbdist; r = nbdist.rank()",
            start,
            "for i in range(999): nbdist.log(x=i + r)",
            ending,
        ]
    )
    run_script(source, ranks=3)
    [run] = nbdist.runs()
    assert (run.status, run.world_size, run.source) == (status, 3, source.strip())
    assert run.activity.keys() == {0, 1, 2}
    for rank in range(3):
        np.testing.assert_array_equal(run.series("x", rank)[1], np.arange(999) + rank)
    assert not Path(".nbdist").exists()


KILL_AFTER_SAVE_CODE = """
import os, time, nbdist
from nbdist.tracking import store
nbdist.log(x=1)
saved = lambda: filter(None, map(store.load_run, store.get_runs_directory().glob("*.sqlite")))
while [run.ranks("x") for run in saved()] != [[0, 1]]:
    time.sleep(0.05)
if nbdist.rank(): os.kill(os.getpid(), 9)
nbdist.barrier()
"""


@pytest.mark.slow
def test_saved_points_survive_sigkill(private_cluster):
    get_failures(private_cluster, KILL_AFTER_SAVE_CODE)
    assert reload_run(nbdist.last_run()).latest("x") == {0: 1, 1: 1}
    assert nbdist.last_run().activity[1].state == "dead"
    shutil.rmtree(".nbdist")
    run_script(KILL_AFTER_SAVE_CODE, ranks=2)
    [run] = nbdist.runs()
    assert (run.latest("x"), run.status in ("killed", "failed")) == ({0: 1, 1: 1}, True)


def test_unwritable_directory_warns_once_and_loses_nothing(two_rank_cluster, capsys):
    Path(".nbdist").touch()  # root could write to a read-only directory
    for value in range(3):
        two_rank_cluster.execute(f"nbdist.log(x={value})")
    assert capsys.readouterr().err.count("cannot save runs") == 1
    assert [run.latest("x")[1] for run in nbdist.runs()] == [0, 1, 2]
    Path(".nbdist").unlink()
    wait_until(lambda: not registry.saver.list_unsaved_runs())
    assert [reload_run(run).latest("x")[1] for run in nbdist.runs()] == [0, 1, 2]


def test_full_disk_warns_once_and_keeps_saved_points():
    result = run_script("""
        import resource, nbdist
        from nbdist.tracking.lifecycle import flush_runs
        run = nbdist.start_run()
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        for _ in range(5):
            for i in range(2000): nbdist.log(x=i)
            flush_runs()
        print(len(run.series("x")[0]))
    """)
    assert (result.stdout, result.stderr.count("cannot save runs")) == ("10000\n", 1)
    steps, _ = nbdist.runs()[0].series("x")
    assert 2000 <= len(steps) < 10_000
    np.testing.assert_array_equal(steps, np.arange(len(steps)))


def set_newer_version(path):
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 3")


@pytest.mark.parametrize(
    ("damage_file", "message"),
    [
        (set_newer_version, "needs a newer nbdist"),
        (lambda path: path.write_bytes(b"not a database" * 99), "not a database"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "malformed"),
    ],
)
def test_damaged_or_newer_file_is_skipped_and_unmodified(damage_file, message):
    run_script("import nbdist; nbdist.log(x=1)")
    [path] = store.get_runs_directory().glob("*.sqlite")
    damage_file(path)
    damaged_bytes = path.read_bytes()
    run_script("import nbdist; nbdist.log(x=2)")
    with pytest.warns(UserWarning, match=f"{path.name}.*{message}"):
        assert [run.latest("x") for run in nbdist.runs()] == [{0: 2}]
    assert path.read_bytes() == damaged_bytes


def test_deleted_store_is_rewritten_in_full():
    run = nbdist.start_run()
    for _ in range(2):
        shutil.rmtree(".nbdist", ignore_errors=True)
        for value in range(1000):
            nbdist.log(x=value)
        flush_runs(timeout=30)
    assert len(reload_run(run).series("x")[0]) == 2000


def test_saved_runs_are_released_from_memory(two_rank_cluster):
    two_rank_cluster.execute("nbdist.log(x=1)")
    first = weakref.ref(nbdist.last_run())
    two_rank_cluster.execute("nbdist.log(x=2)")
    wait_until(lambda: [gc.collect(), first()][1] is None)
    assert nbdist.runs()[0].latest("x") == {0: 1, 1: 1}


def test_git_ignores_store():
    subprocess.run(["git", "init", "--quiet"], check=True)
    subprocess.run([sys.executable, "-c", "import nbdist; nbdist.log(x=1)"], check=True)
    assert nbdist.runs()
    assert subprocess.check_output(["git", "status", "--short"]) == b""
