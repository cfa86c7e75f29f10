"""`Cluster.map` on ranks that survive it."""

import itertools
import os
import random
import sqlite3
import sys
import threading
import time
import weakref
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import nbdist
from nbdist import MapError


@pytest.fixture
def cluster(two_rank_cluster):
    return two_rank_cluster


def test_results_match_the_builtin(cluster, capsys):
    assert cluster.map(lambda x: x * x, range(10_000)) == [x * x for x in range(10_000)]
    assert cluster.map(pow, (x for x in range(5)), itertools.repeat(2)) == [0, 1, 4, 9, 16]
    assert cluster.map(lambda a, b: a + b, "abc", ["x", "y"]) == ["ax", "by"]
    assert cluster.map(lambda x: x, [None, b"", (), b"x"]) == [None, b"", (), b"x"]
    assert cluster.map(abs, []) == []
    assert cluster.map(str.upper, ["a", "b" * 300]) == ["A", "B" * 300]
    assert repr(cluster.map(abs, np.array([-1, 2]))) == "[np.int64(1), np.int64(2)]"
    assert capsys.readouterr().out == ""
    with closing(sqlite3.connect(":memory:")) as database:  # which only this thread may use
        rows = (database.execute("select ?", [x]).fetchone()[0] for x in [bytes(1 << 20)] * 6)
        assert cluster.map(len, rows) == [1 << 20] * 6


def test_bad_arguments_are_refused(cluster):
    with pytest.raises(TypeError, match="a function and an iterable"):
        cluster.map([1], abs)
    with pytest.raises(ValueError, match="ranks_per_task must be from 1 to 2, got 3"):
        cluster.map(abs, [1], ranks_per_task=3)
    lock = threading.Lock()
    with pytest.raises(TypeError, match="the function cannot be pickled"):
        cluster.map(lambda _: lock, [1])


def test_each_task_is_its_own_world(three_rank_cluster):
    def describe_world(x):
        return nbdist.rank(), nbdist.size(), nbdist.allreduce(x), os.getpid()

    pids = three_rank_cluster.run(os.getpid)
    results = three_rank_cluster.options(ranks=[2]).map(describe_world, [1, 2])
    assert results == [(0, 1, 1, pids[2]), (0, 1, 2, pids[2])]
    results = three_rank_cluster.options(ranks=[1, 2]).map(describe_world, [1, 2], ranks_per_task=2)
    assert results == [(0, 2, 2, pids[1]), (0, 2, 4, pids[1])]


def test_items_are_isolated(cluster):
    namespace = vars(sys.modules["__main__"])  # as in a notebook
    exec(
        "def count_calls(values):\n global map_count\n map_count += 1\n values.append(0)\n"
        " return map_count, len(values)",
        namespace,
    )
    count_calls = namespace.pop("count_calls")
    cluster.execute("map_count = 10")
    assert cluster.map(count_calls, [[]] * 100) == [(11, 1)] * 100
    assert cluster.pull("map_count") == [10, 10]


@pytest.mark.parametrize("first_writer", [0, 30])
def test_change_of_a_large_container_reaches_no_other_item(cluster, first_writer):
    def update_rows(x):
        if x >= first_writer and x % 10 == 0:
            rows.append(x)
            return 20_000
        return len(rows)

    rows = list(range(20_000))
    assert cluster.map(update_rows, range(100)) == [20_000] * 100


def test_random_numbers_depend_only_on_seed_and_index(cluster):
    def draw_numbers(_):
        numbers = random.random(), np.random.rand(), generator.random()
        random.seed(0)
        return numbers

    generator = np.random.default_rng(0)
    random.seed(1)
    numbers = cluster.map(draw_numbers, range(100))
    assert len(set(itertools.chain(*numbers))) == 300
    assert cluster.map(draw_numbers, range(1)) != numbers[:1]
    random.seed(1)
    assert cluster.options(ranks=[1]).map(draw_numbers, range(100)) == numbers


def test_items_print_and_log_separately(cluster, capsys):
    def report_item(x):
        print("item", x)
        if x % 10 == 0:
            nbdist.log(x=x)

    cluster.options(name="mapped").map(report_item, range(40))
    lines = [line.partition("] ")[2] for line in capsys.readouterr().out.splitlines()]
    assert sorted(lines) == sorted(f"item {x}" for x in range(40))
    runs = nbdist.runs(name="mapped")
    values = sorted(run.series("x")[1].tolist() for run in runs)
    assert values == [[0], [10], [20], [30]]


def test_items_behind_a_long_one_move_to_another_rank(cluster):
    def wait_for_successors(x):
        Path(f"done-{x}").touch()
        while x == 200 and len(os.listdir()) < 400 + entry_count:
            time.sleep(0.01)
        return x

    entry_count = len(os.listdir())
    assert cluster.options(timeout=60).map(wait_for_successors, range(400)) == list(range(400))


def test_failures_name_their_items(cluster):
    class Unloadable:
        def __reduce__(self):
            return int, ("not a number",)

    def convert_item(x):
        return {"lock": threading.Lock(), "unloadable": Unloadable()}.get(x) or 1 / x

    items = [1, 0, "lock", 2, "unloadable", threading.Lock(), Unloadable(), 4]
    with pytest.raises(MapError, match="5 items failed: 1, 2, 4, 5, 6") as raised:
        cluster.map(convert_item, items)
    failures = raised.value.failures
    assert raised.value.results == {0: 1, 3: 0.5, 7: 0.25}
    assert list(failures) == [1, 2, 4, 5, 6]
    assert "convert_item" in failures[1].traceback
    assert "the result cannot be pickled" in failures[2].message
    assert "the result cannot be unpickled" in failures[4].message
    assert "the item cannot be pickled" in failures[5].message
    with pytest.raises(MapError, match=r"item 2 \(0\) failed: ZeroDivisionError"):
        cluster.map(lambda x: 1 / x, [2, 1, 0])
    with pytest.raises(MapError, match="reading the item failed") as raised:
        cluster.map(abs, (1 // x for x in [-1, 0]))
    assert raised.value.results == {0: 1}


def test_failure_or_deadlock_of_several_ranks_costs_one_item(cluster):
    def run_item(name):
        if name == "deadlock":
            nbdist.barrier() if nbdist.rank() else nbdist.recv(1)
        if name == "raise" and nbdist.rank():
            raise KeyError(name)
        return nbdist.allreduce(1)

    with pytest.raises(MapError, match=r"item 1 \('deadlock'\)") as raised:
        cluster.map(run_item, ["a", "deadlock", "raise", "b"], ranks_per_task=2)
    assert raised.value.results == {0: 2, 3: 2}
    assert "deadlock" in raised.value.failures[1].message
    assert raised.value.failures[2].name == "KeyError"


def test_timeout_keeps_results_and_shows_progress(cluster, capsys):
    with pytest.raises(MapError, match=r"item 50 \(600\).*timed out") as raised:
        cluster.options(timeout=1.5).map(time.sleep, [0] * 50 + [600] + [0] * 49)
    assert sorted(raised.value.results) == [x for x in range(100) if x != 50]
    assert "100/100" in capsys.readouterr().err


def test_large_items_are_not_all_held(cluster):
    references, live_counts = [], []

    def generate_arrays():
        for value in range(30):
            array = np.full(300_000, value)
            references.append(weakref.ref(array))
            live_counts.append(sum(reference() is not None for reference in references))
            yield array

    results = cluster.map(np.negative, generate_arrays())
    assert [(result[-1], len(result)) for result in results] == [(-x, 300_000) for x in range(30)]
    assert max(live_counts) <= 8
