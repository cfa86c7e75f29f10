"""Searching, comparing, following, resuming and deleting stored runs in one process."""

import math
import os
import sqlite3
import time
from array import array
from contextlib import closing

import pytest
from IPython.lib.pretty import pretty
from support import ROOT

import nbdist
from nbdist.tracking import find_run, store
from nbdist.tracking.run import Run
from nbdist.tracking.store import claims
from nbdist.tracking.store.follower import StoreFollower


def save_run(name, losses=(), **fields):
    """`losses` has the last value of each rank."""
    run = Run(name, **{"status": "finished"} | fields)
    for rank, loss in enumerate(losses):
        run.points["loss", rank] = array("d", [0, 0, -5, 1, 0, loss])
    store.RunFile(store.get_run_path(run.id)).save_run(run)
    return run


def list_names(**filters):
    return [run.name for run in nbdist.runs(**filters)]


def test_runs_are_filtered_and_compared():
    save_run("ResNet[1]", [math.nan], params={"lr": 0.1, "adam": {"betas": (1, 2)}})
    save_run("resnet b", [1, 5], params={"lr": 0.2, "name": "x"}, status="failed")
    save_run("vit", [2, 2], params={"lr": 0.1})
    save_run("empty")
    assert list_names(name=" resnet*") == ["ResNet[1]", "resnet b"]
    assert list_names(name="ResNet[1]") == ["ResNet[1]"]
    assert list_names(status="Failed, killed") == list_names(status=["failed"]) == ["resnet b"]
    assert list_names(params={"lr": 0.1}) == ["ResNet[1]", "vit"]
    assert list_names(params={"adam.betas": [1, 2]}) == ["ResNet[1]"]
    with pytest.raises(ValueError, match=r"running, finished.*'done'"):
        nbdist.runs(status="done")
    runs = nbdist.runs()
    assert runs.find_best_run(minimize="loss").name == "vit"
    assert runs.find_best_run(maximize="loss").name == "resnet b"
    assert runs[:2].find_best_run(minimize="loss").name == "resnet b"
    with pytest.raises(ValueError, match="NaN"):
        runs[:1].find_best_run(minimize="loss")
    with pytest.raises(ValueError, match=r"only \['loss'\]"):
        runs.find_best_run(minimize="los")
    frame = runs.to_pandas()
    assert frame["loss"].tolist()[1:3] == [3, 2]
    assert (frame["name"][1], frame["params.name"][1]) == ("resnet b", "x")
    assert pretty(runs).splitlines()[3].split()[:3] == ["[2]", "vit", "finished"]
    for text in "3", " VIT ", runs[2].id, runs[2].id[-8:]:
        assert find_run(text).id == runs[2].id
    for text in "5", "", runs[2].id[:8]:
        with pytest.raises(nbdist.NbdistError):
            find_run(text)


def test_listing_shows_differing_params_without_an_open_runs_secrets():
    save_run("stored", params={"width": 8, "size": "1"})
    run = nbdist.start_run("open", params={"width": 8.0, "size": 1})
    run.params["password"] = "k2m9x7q4"
    header, *rows = (line.split() for line in pretty(nbdist.runs()).splitlines())
    assert header[-3:] == ["size", "password", "RANKS"]
    assert [row[-3:-1] for row in rows] == [["'1'", "-"], ["1", "<hidden>"]]


def test_follower_extends_same_arrays():
    run, follower = Run("growing"), StoreFollower()
    file = store.RunFile(store.get_run_path(run.id))
    run.append_points(("loss", 0), array("d", [0, 0, math.nan]))
    file.save_run(run)
    [followed] = follower.read_runs()
    assert (follower.read_runs(), follower.revision) == ([followed], 1)
    points = followed.points["loss", 0]
    for revision, count in enumerate([200, 4918, 1, 11_000, 7], 2):  # across the blocks' ends
        run.append_points(("loss", 0), array("d", range(3 * count)))
        file.save_run(run)
        assert (follower.read_runs(), follower.revision) == ([followed], revision)
        assert points.tobytes() == run.points["loss", 0].tobytes()
        assert store.load_run(file.path).points["loss", 0].tobytes() == points.tobytes()
    file.path.unlink()
    assert (follower.read_runs(), follower.revision) == ([], 7)


def test_block_status_follows_exception():
    for error, status in (ValueError, "failed"), (KeyboardInterrupt, "interrupted"):
        with pytest.raises(error), nbdist.start_run() as run:
            raise error
        assert store.load_run(store.get_run_path(run.id)).status == status
    with nbdist.start_run(resume=run):
        assert nbdist.start_run(resume=f" {run.id} ") is run
    assert run.status == "finished"
    with pytest.raises(nbdist.NbdistError, match="no run with the id 'absent'"):
        nbdist.start_run(resume="absent")


def test_format_1_run_is_resumed():
    store.create_directory(store.get_runs_directory())
    with closing(sqlite3.connect(path := store.get_run_path("old"))) as database:
        database.executescript((ROOT / "tests/ranks/store_format_1.sql").read_text())
    old = store.load_run(path)
    expected = {key: points[:] for key, points in old.points.items()}
    with nbdist.start_run(resume="old"):
        nbdist.log({old.metrics[0]: 7.0})
    new, key = store.load_run(path), (old.metrics[0], 0)
    assert new.points[key][-3::2].tolist() == [expected[key][-3] + 1, 7]
    del new.points[key][-3:]
    assert {k: v.tobytes() for k, v in new.points.items()} == {
        k: v.tobytes() for k, v in expected.items()
    }
    assert (new.name, new.params, new.activity) == (old.name, old.params, old.activity)
    assert new.source.startswith(old.source)


def test_claims_of_dead_and_remote_processes(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("socket.gethostname", lambda: "other")
        path = store.get_run_path(save_run("remote", status="running").id)
    with pytest.raises(nbdist.NbdistError, match="on host other"):
        nbdist.start_run(resume=path.stem)
    os.utime(path, (0, time.time() - 301))
    with monkeypatch.context() as patch:
        patch.setattr("os.getpid", lambda: 2**22 + 1)  # above any process id
        claims.acquire_claim(path)
    with nbdist.start_run(resume=path.stem) as run:
        nbdist.log(note=nbdist.Text("x"))
    run.delete()
    assert os.listdir(path.parent) == [".gitignore"]


def test_search_matches_float32_and_explains_wrong_types():
    with nbdist.start_run(params={"lr": array("f", [0.1])[0]}) as run:
        pass
    assert nbdist.runs(params={"lr": 0.1}) == [run]
    assert nbdist.runs(params={"lr": 0.1000001}) == []
    with pytest.raises(TypeError, match="must be a dict"):
        nbdist.runs(params="lr=0.1")
    with pytest.raises(ValueError, match="must be one of"):
        nbdist.runs(status=1)
    with pytest.raises(TypeError, match="resume="):
        nbdist.start_run(run)
