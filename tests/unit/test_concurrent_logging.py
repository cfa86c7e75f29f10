"""Logging while another thread logs, or while an ordinary SQLite connection reads the run."""

import sqlite3
import sys
from array import array
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import pytest

import nbdist
from nbdist.tracking import store
from nbdist.tracking.run import Run


def test_threads_never_repeat_automatic_step():
    def log_points():
        for index in range(30_000):
            nbdist.log({f"metric {index // 100}": 1.0})

    run, previous_interval = nbdist.start_run(), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            for future in [pool.submit(log_points) for _ in range(4)]:
                future.result()
    finally:
        sys.setswitchinterval(previous_interval)
        nbdist.end_run()
    for name in run.metrics:
        np.testing.assert_array_equal(run.series(name)[0], np.arange(400))


@pytest.fixture
def run_file():
    return store.RunFile(store.get_run_path("run"))


def test_sqlite_reader_does_not_roll_back_save(run_file):
    has_journal_after_query = []

    class QueriedPoints(array):
        def __getitem__(self, index):
            # By then the save has exceeded SQLite's cache, and changed the file.
            if index.start >= 960_000 and not has_journal_after_query:
                with (
                    closing(sqlite3.connect(run_file.path, timeout=0)) as database,
                    suppress(sqlite3.OperationalError),
                ):
                    database.execute("SELECT * FROM records").fetchall()
                has_journal_after_query.append(
                    run_file.path.with_suffix(".sqlite-journal").exists()
                )
            return super().__getitem__(index)

    run = Run(points={("x", 0): QueriedPoints("d", range(3000))})
    run_file.save_run(run)
    run.points["x", 0].extend(range(999_999))
    run_file.save_run(run)
    assert store.load_run(run_file.path).points["x", 0] == run.points["x", 0]
    assert has_journal_after_query == [True]
    with closing(sqlite3.connect(run_file.path, timeout=0)) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@pytest.mark.parametrize("statement", ["BEGIN", "BEGIN IMMEDIATE"])
def test_open_transaction_does_not_prevent_save(run_file, statement):
    run = Run("before")
    run_file.save_run(run)
    with closing(sqlite3.connect(run_file.path, autocommit=True)) as database:
        database.execute(statement)
        database.execute("SELECT * FROM records").fetchone()
        run.name = "after"
        run_file.save_run(run)
    assert store.load_run(run_file.path).name == "after"
