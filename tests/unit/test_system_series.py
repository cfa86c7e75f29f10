"""The sampling of resource use, and the store's records for each kind of series."""

import json
import sqlite3
from array import array
from contextlib import closing

import numpy as np

from nbdist.tracking.activity import Activity
from nbdist.tracking.deltas import RunCursor, apply_delta
from nbdist.tracking.run import Run
from nbdist.tracking.series import LOGGED_KINDS, SERIES_KINDS
from nbdist.tracking.store import RunFile, load_run
from nbdist.tracking.system_series import sample_activity


def test_samples_are_means_since_the_previous_one():
    run = Run()
    for totals in [
        Activity(10, waiting=5, cpu=1, memory=1),
        Activity(10.5, waiting=5, cpu=2, memory=2),
        Activity(12, waiting=5.5, cpu=4, memory=3),
        Activity(16, waiting=9.5, cpu=4, memory=4, gpu=1, gpu_memory=9),
        Activity(1),  # another process
        Activity(2, cpu=1, memory=5),
    ]:
        sample_activity(run, 3, totals)
    frame = run.to_pandas(system=True)
    assert {
        name: rows.values.tolist() for name, rows in frame.groupby("name")[["step", "value"]]
    } == {
        "cpu": [[0, 150], [1, 0], [2, 100]],
        "memory": [[0, 3], [1, 4], [2, 5]],
        "waiting": [[0, 25], [1, 100], [2, 0]],
        "device load": [[1, 25], [2, 0]],
        "device memory": [[1, 9], [2, 0]],
    }
    assert set(frame["rank"]) == {3}
    assert (run.metrics, len(run.to_pandas())) == ([], 0)


def test_sample_count_over_twelve_hours_is_bounded():
    run = Run()
    for seconds in np.arange(0, 12 * 3600, 0.7):
        sample_activity(run, 0, Activity(seconds))
    assert 1000 < len(run.system_points["cpu", 0]) // 3 < 1300


def test_kinds_with_one_name_stay_separate_in_deltas_and_the_store(tmp_path):
    run, copy, file = Run(), Run(), RunFile(tmp_path / "run.sqlite")
    cursor, key = RunCursor(run), ("x", 0)
    for attempt in 10, 20:
        for index, kind in enumerate(SERIES_KINDS):
            run.append_points(key, array("d", [0, 0, attempt + index]), kind)
        apply_delta(copy, cursor.read_delta())
        file.save_run(copy)
        run.record_restart(key, 0, "media")
    stored = load_run(file.path)
    values = {kind: list(stored.read_points(key, kind)[2::3]) for kind in SERIES_KINDS}
    assert values == {"metric": [10, 20], "system": [11, 21], "media": [22]}
    assert not RunCursor(run, kinds=LOGGED_KINDS).read_delta().select_points("system")
    with closing(sqlite3.connect(file.path)) as database:
        records = dict(database.execute("SELECT key, json FROM records"))
        block_series = database.execute("SELECT series FROM blocks ORDER BY series").fetchall()
    assert [json.loads(records[f"{p}/0"])[4] for p in ("series", "system", "media")] == [20, 21, 22]
    assert block_series == [(0,), (2**32,), (2**33,)]
    assert "restarts" not in records  # which an older reader would apply to the metric
