"""A run's file: damage, permissions, full disks, refused locks, concurrent readers and cost."""

import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from array import array
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support import ROOT, run_script, wait_until

import nbdist
from nbdist.display.output.limiter import create_log_path
from nbdist.tracking import store
from nbdist.tracking.activity import Activity
from nbdist.tracking.lifecycle import flush_runs
from nbdist.tracking.run import Run


def append_points(run, key, count):
    """Each value is its step plus a half."""
    start = len(run.points.get(key, ())) // 3
    steps = np.arange(start, start + count, dtype=float)
    run.append_points(key, array("d", np.column_stack([steps, steps, steps + 0.5]).tobytes()))


def describe_run(run):
    points = {key: bytes(run.points[key]) for key in run.points}
    return run.copy_header()._replace(id=""), run.source, run.activity, run.metrics, points


@pytest.fixture(scope="module")
def saved_run(tmp_path_factory):
    """A run that was saved three times, and its file's bytes."""
    run = Run("name", params={"lr": 0.1}, source="log(x=1)", activity={0: Activity(1.0)})
    file = store.RunFile(tmp_path_factory.mktemp("saved") / "runs" / "run.sqlite")
    for status in "running", "running", "finished":
        run.status = status
        for key, count in (("a", 0), 150), (("a", 1), 60), (("b", 0), 1):
            append_points(run, key, count)
        file.save_run(run)
    assert describe_run(store.load_run(file.path)) == describe_run(run)
    return run, file.path.read_bytes()


@given(cut=st.integers(1, 50_000))
@example(cut=1)
@example(cut=4096)
@example(cut=10**9)
def test_truncated_file_is_reported(saved_run, cut):
    Path("cut.sqlite").write_bytes(saved_run[1][:-cut])
    with pytest.raises(nbdist.NbdistError, match=r"cut\.sqlite"):
        store.load_run(Path("cut.sqlite"))


@given(data=st.data())
def test_flipped_byte_is_harmless_or_reported(saved_run, data):
    run, content = saved_run[0], bytearray(saved_run[1])
    used_offsets = np.flatnonzero(content)
    offset = used_offsets[data.draw(st.integers(0, len(used_offsets) - 1))]
    content[offset] ^= data.draw(st.integers(1, 255))
    Path("flipped.sqlite").write_bytes(content)
    try:
        description = describe_run(store.load_run(Path("flipped.sqlite")))
    except nbdist.NbdistError:
        return
    assert description == describe_run(run)


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM records WHERE key = 'series/2'",
        "UPDATE records SET json = replace(json, '0.1', '0.2') WHERE key = 'params'",
        "DELETE FROM blocks WHERE series = 0 AND start = 160",
        "DELETE FROM blocks WHERE series = 0 AND start = 320",
        "UPDATE blocks SET data = zeroblob(length(data)) WHERE series = 2",
    ],
)
def test_changed_row_is_reported(saved_run, statement):
    Path("run.sqlite").write_bytes(saved_run[1])
    with closing(sqlite3.connect("run.sqlite", autocommit=True)) as database:
        assert database.execute(statement).rowcount == 1
    with pytest.raises(nbdist.NbdistError, match="damaged"):
        describe_run(store.load_run(Path("run.sqlite")))


@pytest.mark.parametrize("kept_bytes", [0, -1, -4096])
def test_writer_restores_its_truncated_file(kept_bytes):
    run, file = Run(), store.RunFile(store.get_run_path("run"))
    for _ in range(2):
        append_points(run, ("x", 0), 1000)
        file.save_run(run)
        assert describe_run(store.load_run(file.path)) == describe_run(run)
        file.path.write_bytes(file.path.read_bytes()[:kept_bytes])


def restore_format_1_file():
    store.create_directory(store.get_runs_directory())
    with closing(sqlite3.connect(path := store.get_run_path("old"))) as database:
        database.executescript((ROOT / "tests/ranks/store_format_1.sql").read_text())
    return path


def test_format_1_file_is_migrated_by_saving_it():
    path = restore_format_1_file()
    expected = describe_run(store.load_run(path))
    store.RunFile(path).save_run(store.load_run(path))
    assert describe_run(store.load_run(path)) == expected


def test_truncated_format_1_file_is_reported():
    path = restore_format_1_file()
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.warns(UserWarning, match="truncated"):
        assert not nbdist.runs()


def list_exposed_paths(directory):
    paths = [directory, *directory.rglob("*")]
    return {str(path) for path in paths if path.lstat().st_mode & 0o077 and not path.is_symlink()}


@pytest.fixture
def open_umask():
    previous_umask = os.umask(0)
    yield
    os.umask(previous_umask)


def create_files(*names):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def write_run_and_log():
    store.RunFile(store.get_run_path(Run().id)).save_run(Run())
    create_log_path(".log").write_text("output")


@pytest.mark.parametrize("is_old", [False, True])
def test_store_is_private(open_umask, is_old):
    create_files("outside/file")
    if is_old:
        create_files(".nbdist/runs/old.sqlite", ".nbdist/logs/old.log", ".nbdist/other/a/b.zip")
        Path(".nbdist/link").symlink_to("../outside")
    write_run_and_log()
    assert not list_exposed_paths(Path(".nbdist"))
    assert list_exposed_paths(Path("outside")) == {"outside", "outside/file"}


def test_users_files_in_home_keep_their_permissions(open_umask, monkeypatch):
    monkeypatch.setenv("NBDIST_HOME", "project")
    create_files("project/train.py", "project/runs/tensorboard/events")
    expected = list_exposed_paths(Path("project"))
    create_files(f"project/runs/{Run().id}.sqlite", f"project/logs/{Run().id}.log")
    create_files("project/logs/.gitignore")
    write_run_and_log()
    assert list_exposed_paths(Path("project")) == expected


def test_unsaved_run_moves_to_new_home(monkeypatch, capsys):
    Path(".nbdist").touch()
    run = nbdist.start_run()
    nbdist.log(x=1)
    nbdist.end_run()
    assert "NBDIST_HOME" in capsys.readouterr().err
    monkeypatch.setenv("NBDIST_HOME", "other")
    flush_runs(timeout=30)
    assert store.load_run(store.get_run_path(run.id)).latest("x") == {0: 1}


def test_full_disk_keeps_points_that_fit():
    result = run_script("""
        import resource, nbdist
        nbdist.rank()  # creates the world's shared file, which exceeds the limit
        resource.setrlimit(resource.RLIMIT_FSIZE, (240_000, 240_000))
        for i in range(20_000): nbdist.log(x=i)
    """)
    assert result.stderr.count("cannot save runs") == 1
    [run] = nbdist.runs()
    steps, _ = run.series("x")
    assert (run.status, len(steps) > 8000) == ("killed", True)
    np.testing.assert_array_equal(steps, np.arange(len(steps)))


def count_written_bytes():
    return int(Path("/proc/thread-self/io").read_text().split()[3])


def test_save_writes_only_what_is_new():
    run = Run(params={"items": list(range(100_000))}, source="x = 1\n" * 20_000)
    for index in range(1000):
        append_points(run, (f"metric {index}", 0), 50)
    append_points(run, ("long", 0), 100_000)
    file = store.RunFile(store.get_run_path(run.id))
    file.save_run(run)
    append_points(run, ("long", 0), 1)
    run.status, initial_count = "finished", count_written_bytes()
    file.save_run(run)
    assert count_written_bytes() - initial_count < 100_000 < file.path.stat().st_size / 40


def test_reading_all_series_scans_keys_once():
    class CountingPoints(dict):
        scan_count = 0

        def __iter__(self):
            self.scan_count += 1
            return super().__iter__()

    run = Run(points=CountingPoints({(str(i), 0): array("d", [0, 0, i]) for i in range(50)}))
    for name in run.metrics:
        assert run.series(name)[1] == run.latest(name)[0] == int(name)
    assert run.points.scan_count == 1
    append_points(run, ("7", 1), 1)
    assert run.ranks("7") == [0, 1]


REFUSE_LOCKS_CODE = """
#include <errno.h>
#include <linux/fcntl.h>
#include <sys/syscall.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
int refuse_lock(int fd, int command, void *argument) __asm__("fcntl64");
int refuse_lock(int fd, int command, void *argument) {
    char link[32], path[4096] = "", directory[4096];
    sprintf(link, "/proc/self/fd/%d", fd);
    readlink(link, path, sizeof path - 1);
    int is_lock = command == F_GETLK || command == F_SETLK || command == F_SETLKW
        || command == F_OFD_SETLK;
    if (!is_lock || !strstr(path, getcwd(directory, sizeof directory)))
        return syscall(SYS_fcntl, fd, command, argument);
    errno = ENOLCK;
    return -1;
}
int refuse_old_lock(int, int, void *) __asm__("fcntl") __attribute__((alias("fcntl64")));
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_store_works_where_locks_are_refused(tmp_path):
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "refuse_locks.so"]
    subprocess.run(command, input=REFUSE_LOCKS_CODE, text=True, check=True)
    source = """
        import sqlite3, nbdist
        from nbdist.tracking import lifecycle, store
        try: sqlite3.connect("control.sqlite").execute("CREATE TABLE t (x)")
        except sqlite3.OperationalError: print("refused")
        for value in range(3):
            nbdist.log(x=value)
            lifecycle.flush_runs(30)
        print(store.load_run(store.get_run_path(nbdist.last_run().id)).series("x")[1])
    """
    result = run_script(source, LD_PRELOAD=str(tmp_path / "refuse_locks.so"))
    assert (result.stdout, result.stderr) == ("refused\n[0. 1. 2.]\n", "")


SAVE_FOREVER_CODE = """
import itertools, pathlib
from array import array
from nbdist.tracking import store
from nbdist.tracking.run import Run
run, file = Run(), store.RunFile(pathlib.Path("runs/run.sqlite"))
for count in itertools.count(7, 7):
    points = array("d", sorted([*range(count - 7, count)] * 3))
    for rank in range(20):
        run.append_points(("x", rank), points)
    run.name = str(count)
    file.save_run(run)
"""


def read_consistent_count(path):
    run = store.load_run(path)
    assert run.ranks("x") == list(range(20))
    for rank in range(20):
        np.testing.assert_array_equal(run.series("x", rank)[1], np.arange(int(run.name)))
    return int(run.name)


@pytest.mark.slow
def test_reader_sees_only_committed_states_of_live_writer():
    path = Path("runs/run.sqlite")
    with subprocess.Popen([sys.executable, "-c", SAVE_FOREVER_CODE]) as writer:
        try:
            wait_until(path.exists)
            counts = []
            while len(set(counts)) < 15 and writer.poll() is None:
                counts.append(read_consistent_count(path))
            assert (counts, writer.poll()) == (sorted(counts), None)
        finally:
            writer.kill()
    assert read_consistent_count(path) >= counts[-1]


def test_writer_killed_in_save_leaves_previous_state():
    # The save exceeds SQLite's cache, so the file has been partly overwritten at the kill.
    result = run_script("""
        import os, pathlib
        from array import array
        from nbdist.tracking import store
        from nbdist.tracking.run import Run
        class FatalPoints(array):
            def __getitem__(self, index):
                if index.start > 900_000: os.kill(os.getpid(), 9)
                return super().__getitem__(index)
        run = Run("before", points={("x", 0): FatalPoints("d", range(3000))})
        file = store.RunFile(pathlib.Path("runs/run.sqlite"))
        file.save_run(run)
        run.name = "after"
        run.points["x", 0].extend(range(999_999))
        file.save_run(run)
    """)
    assert result.returncode in (-signal.SIGKILL, 128 + signal.SIGKILL)
    contents = {path: path.read_bytes() for path in Path("runs").glob("run.*")}
    assert len(contents) == 2
    run = store.load_run(Path("runs/run.sqlite"))
    assert (run.name, run.status) == ("before", "killed")
    assert run.points["x", 0] == array("d", range(3000))
    assert contents == {path: path.read_bytes() for path in Path("runs").glob("run.*")}
