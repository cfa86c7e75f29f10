"""A restarted job's points replace those of the same steps: in memory, the store and charts."""

import json
import sqlite3
from array import array
from contextlib import closing

import pytest

from nbdist.display.charts.data.curves import build_curves
from nbdist.display.charts.data.specs import build_run_panels
from nbdist.tracking.deltas import RunCursor, apply_delta
from nbdist.tracking.run import Run
from nbdist.tracking.store import RunFile, load_run

KEY = "loss", 0


def append_steps(run, steps, value):
    for step in steps:
        run.append_points(KEY, array("d", [step, 0, value]))


def list_points(run):
    return list(zip(*(column.tolist() for column in run.series("loss")), strict=True))


@pytest.mark.parametrize(
    ("first_steps", "kept_count", "second_steps", "expected_steps", "expected_values"),
    [
        ([0, 1, 2, 3], 0, [2, 3, 4], [0, 1, 2, 3, 4], [9, 9, 1, 1, 1]),
        ([0, 1, 2, 3], 0, [0, 2], [0, 1, 2, 3], [1, 9, 1, 9]),
        ([0, 1, 0, 1], 3, [1, 0, 1], [0, 1, 0, 1, 0, 1], [9, 9, 9, 1, 1, 1]),
        ([5, 5, 5], 1, [5, 5, 5], [5, 5, 5, 5], [9, 1, 1, 1]),
        ([0, 1], 2, [0, 1], [0, 1, 0, 1], [9, 9, 1, 1]),
    ],
)
def test_all_readers_see_the_remaining_points(
    tmp_path, first_steps, kept_count, second_steps, expected_steps, expected_values
):
    run, copy, file = Run(), Run(), RunFile(tmp_path / "run.sqlite")
    cursor = RunCursor(run)

    def update_readers():
        file.save_run(run)
        apply_delta(copy, cursor.read_delta())
        return build_curves(*build_run_panels(run))[0]

    append_steps(run, first_steps, 9)
    update_readers()
    run.record_restart(KEY, kept_count)
    for step in second_steps:
        append_steps(run, [step], 1)
        curve = update_readers()

    expected = list(zip(expected_steps, expected_values, strict=True))
    assert list_points(run) == list_points(copy) == list_points(load_run(file.path)) == expected
    assert run.to_pandas().value.tolist() == expected_values
    assert run.latest("loss") == {0: expected_values[-1]}
    assert [value for value in curve.y if value == value] == expected_values


def test_series_record_describes_the_remaining_points(tmp_path):
    run, file = Run(), RunFile(tmp_path / "run.sqlite")
    append_steps(run, [0, 1], 9)
    file.save_run(run)
    run.record_restart(KEY, 0)
    append_steps(run, [0, 1], 1)
    file.save_run(run)
    with closing(sqlite3.connect(file.path)) as database:
        records = dict(database.execute("SELECT key, json FROM records"))
        assert database.execute("PRAGMA user_version").fetchall() == [(2,)]
    assert json.loads(records["series/0"]) == ["loss", 0, 4, 1, 1, 1, 1]
    assert json.loads(records["restarts"]) == [["loss", 0, [[2, 0]]]]
