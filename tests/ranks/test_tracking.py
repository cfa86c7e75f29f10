"""`log` and runs, on the ranks and in the kernel."""

import gc
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from support import get_failures, wait_until

import nbdist
from nbdist.tracking import store


def test_all_points_reach_kernel(two_rank_cluster):
    two_rank_cluster.options(name="many").execute(
        "import time\nfor i in range(50_000):\n"
        "    nbdist.log({'a/b': i}, loss=i + nbdist.rank() / 2, step=2 * i)\n"
        "    if i % 10_000 == 0: time.sleep(0.1)"
    )
    run = nbdist.last_run()
    assert (run.name, run.status, run.metrics) == ("many", "finished", ["a/b", "loss"])
    steps, values = run.series("loss", rank=1)
    np.testing.assert_array_equal(steps, 2 * np.arange(50_000))
    np.testing.assert_array_equal(values, np.arange(50_000) + 0.5)
    table = run.to_pandas()
    assert list(table.columns) == ["rank", "name", "step", "time", "value"]
    assert table.groupby(["name", "rank"]).value.last().tolist() == [49_999] * 3 + [49_999.5]


def test_each_logging_cell_is_a_run_and_keeps_points_on_failure(two_rank_cluster):
    before = len(nbdist.runs())
    two_rank_cluster.execute("nbdist.log(x=1)")
    two_rank_cluster.execute("pass")
    get_failures(two_rank_cluster, "if nbdist.rank(): nbdist.log(x=2); 1 / 0")
    first, second = nbdist.runs()[before:]
    assert (first.status, second.status) == ("finished", "failed")
    assert second.series("x", rank=1)[1].tolist() == [2]
    with pytest.raises(KeyError, match="logged on rank 1, not on 0"):
        second.series("x")


@pytest.mark.parametrize("start_on_ranks", [False, True])
@pytest.mark.parametrize("end_on_ranks", [False, True])
def test_started_run_spans_cells(two_rank_cluster, start_on_ranks, end_on_ranks):
    def start_long_run():
        nbdist.start_run("long", params={"lr": np.float32(0.5), "dtype": torch.half})

    two_rank_cluster.run(start_long_run) if start_on_ranks else start_long_run()
    two_rank_cluster.execute("nbdist.log(x=1)")
    get_failures(two_rank_cluster, "nbdist.log(x=2); 1 / 0")
    run = nbdist.last_run()
    assert run.status == "running"
    two_rank_cluster.run(nbdist.end_run) if end_on_ranks else nbdist.end_run()
    two_rank_cluster.execute("nbdist.log(x=3)")
    assert (run.name, run.status) == ("long", "failed")
    assert run.params == {"lr": 0.5, "dtype": "torch.float16"}
    assert [list(column) for column in run.series("x", rank=1)] == [[0, 1], [1, 2]]


def test_log_accepts_any_real_scalar():
    run = nbdist.start_run()
    for value in [
        1,
        np.float32(2),
        np.array([3]),
        torch.ones(1, 1, requires_grad=True) * 4,
        np.nan,
    ]:
        nbdist.log(x=value)
    for value in ["5", None, 1j, torch.ones(2), np.ones(2)]:
        with pytest.raises(TypeError, match="metric 'y' must be one real number"):
            nbdist.log(x=0, y=value)
    np.testing.assert_array_equal(run.series("x")[1], [1, 2, 3, 4, np.nan])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nbdist.log(0.5), "takes named numbers"),
        (lambda: nbdist.log({"x": 1, 2: 3}), "name must be a str"),
        (lambda: nbdist.log(x=1, step=0.5), "step must be an integer"),
        (lambda: nbdist.log(x=1, step=2**60), "step must be below"),
        (lambda: nbdist.log(x=10**400), "metric 'x'"),
    ],
)
def test_rejected_log_call_records_nothing(call, message):
    run = nbdist.start_run()
    with pytest.raises((TypeError, ValueError), match=message):
        call()
    assert run.metrics == []


def test_automatic_step_follows_previous_step():
    run = nbdist.start_run()
    for step in [None, torch.tensor(7), None, np.int8(-3), None, 20.0]:
        nbdist.log(x=1, step=step)
    assert run.series("x")[0].tolist() == [0, 7, 8, -3, -2, 20]


@pytest.mark.slow
def test_automatic_step_continues_after_restart(private_cluster):
    run = nbdist.start_run()
    private_cluster.execute("nbdist.log(x=1); nbdist.log(x=2)")
    private_cluster.restart(3)
    private_cluster.execute("nbdist.log(x=3)")
    assert [run.series("x", rank)[0].tolist() for rank in range(3)] == [[0, 1, 2]] * 2 + [[0]]
    assert run.world_size == 3


def test_run_source_has_only_code_that_logged(two_rank_cluster):
    def log_metric():
        nbdist.log(x=1)

    two_rank_cluster.run(nbdist.start_run)
    run = nbdist.last_run()
    for code in ["nbdist.log(y=1)", "quiet = True", "nbdist.log(y=1)"]:
        two_rank_cluster.execute(code)
    two_rank_cluster.run(log_metric)
    assert (run.source.count("nbdist.log(y=1)"), "quiet" in run.source) == (1, False)
    assert "def log_metric():" in run.source


def test_runs_started_in_one_cell_stay_separate(two_rank_cluster):
    two_rank_cluster.execute(
        "for n in range(20):\n"
        "    nbdist.start_run(f'try {n}')\n"
        "    nbdist.log(x=n + nbdist.rank())\n"
        "nbdist.end_run()"
    )
    summaries = [(run.name, run.status, run.latest("x")) for run in nbdist.runs()]
    assert summaries == [(f"try {n}", "finished", {0: n, 1: n + 1}) for n in range(20)]


def test_points_logged_after_cell_end_are_saved(private_cluster, tmp_path):
    private_cluster.execute(
        "import os, threading, time\n"
        "def late():\n"
        "    while not os.path.exists('go'): time.sleep(0.01)\n"
        "    nbdist.log(x=2)\n"
        "nbdist.log(x=1); threading.Thread(target=late).start()"
    )
    path = store.get_run_path(nbdist.last_run().id)
    nbdist.start_run(), nbdist.end_run(), gc.collect()  # so that the kernel releases the run
    (tmp_path / "go").touch()
    wait_until(lambda: store.load_run(path).latest("x") == {0: 2, 1: 2})
    assert store.load_run(path).series("x", 1)[1].tolist() == [1, 2]


def test_log_in_fork_raises(two_rank_cluster):
    code = (
        "import multiprocessing, functools\nnbdist.log(x=0)\n"
        "with multiprocessing.get_context('fork').Pool(1) as pool:\n"
        "    pool.apply(functools.partial(nbdist.log, x=1))"
    )
    assert "is a fork" in get_failures(two_rank_cluster, code)[0].message


def test_registered_logger_keys_are_stored(two_rank_cluster):
    code = "for key in 'aab': nbdist.register_logger_key('wandb', key * (1 + nbdist.rank()))\n1 / 0"
    get_failures(two_rank_cluster, code)
    assert store.load_run(store.get_run_path(nbdist.last_run().id)).logger_keys == {
        0: {"wandb": "a", "wandb:2": "b"},
        1: {"wandb": "aa", "wandb:2": "bb"},
    }


def test_straggler_is_identified(three_rank_cluster, capsys):
    three_rank_cluster.execute(
        "import time\nfor _ in range(4):\n"
        "    time.sleep(0.25 * (nbdist.rank() == 1)); nbdist.barrier()\n"
        "    if nbdist.rank() == 0: nbdist.log(x=1)"
    )
    run = store.load_run(store.get_run_path(nbdist.last_run().id))
    assert run.straggler == 1
    assert run.activity[1].computing == pytest.approx(
        three_rank_cluster.activity()[1].computing, abs=0.1
    )
    assert run.activity[1].computing >= 1
    assert all(run.activity[rank].waiting > run.activity[rank].computing for rank in (0, 2))
    assert all(
        activity.memory > 1e7 and activity.state == "finished" for activity in run.activity.values()
    )
    assert "Rank 1 is the straggler" in capsys.readouterr().out


def test_activity_reports_final_rank_states(two_rank_cluster):
    get_failures(two_rank_cluster, "assert nbdist.rank() == 0\nnbdist.barrier()")
    assert [activity.state for activity in two_rank_cluster.activity().values()] == [
        "released",
        "failed",
    ]


def test_trace_shows_late_rank(private_cluster):
    private_cluster.execute(
        "import time, numpy\nnbdist.barrier()\ntime.sleep(0.3 * nbdist.rank())\n"
        "nbdist.allreduce(numpy.ones(1000))\nnbdist.export_trace('from ranks.json')"
    )
    for path in private_cluster.export_trace("trace.json"), Path("from ranks.json"):
        events = json.loads(path.read_text())["traceEvents"]
        early, late = (event for event in events if event["name"] == "allreduce")
        assert (early["pid"], late["pid"], late["args"]["bytes"]) == (0, 1, 8000)
        assert early["ts"] < late["ts"] <= early["ts"] + early["dur"] + 1000
        assert early["args"]["waited_us"] > late["args"]["waited_us"]


@pytest.mark.slow
def test_straggler_is_per_run(two_rank_cluster):
    two_rank_cluster.execute(
        "import time\nfor slow in 0, 1, 0:\n"
        "    nbdist.start_run()\n"
        "    time.sleep(0.6 * (nbdist.rank() == slow)); nbdist.barrier()\n"
        "    nbdist.log(x=1); nbdist.end_run()"
    )
    stored = [store.load_run(store.get_run_path(run.id)) for run in nbdist.runs()]
    assert [run.straggler for run in stored] == [0, 1, 0]


@pytest.mark.parametrize(
    ("last_cell", "status"),
    [
        ("nbdist.log(x=2)", "finished"),
        ("nbdist.log(x=2); nbdist.end_run()", "finished"),
        ("nbdist.start_run()", "failed"),
        (
            "try:\n    try: nbdist.log(x=2); 1 / 0\n    finally: nbdist.end_run()\nexcept: pass",
            "failed",
        ),
    ],
)
def test_run_status_is_that_of_last_logging_cell(two_rank_cluster, last_cell, status):
    run = nbdist.start_run()
    get_failures(two_rank_cluster, "nbdist.log(x=1); 1 / 0")
    two_rank_cluster.execute(last_cell)
    nbdist.end_run()
    assert store.load_run(store.get_run_path(run.id)).status == status


def test_rank_only_types_and_edited_params_are_stored(two_rank_cluster):
    two_rank_cluster.options(timeout=20).execute(
        "import argparse, enum, numpy\n"
        "class Name(str, enum.Enum): LOSS = 'loss'\n"
        "run = nbdist.start_run(Name.LOSS, params=argparse.Namespace(lr=1))\n"
        "nbdist.log({Name.LOSS: 1.0})"
    )
    two_rank_cluster.execute(
        "run.params[Name.LOSS] = numpy.float32(0.5); run.params['kind'] = Name"
    )
    run = nbdist.last_run()
    run.params["late"] = np.int8(3)
    nbdist.end_run()
    stored = store.load_run(store.get_run_path(run.id))
    assert (stored.name, stored.metrics) == ("loss", ["loss"])
    assert stored.params == {"lr": 1, "loss": 0.5, "kind": "<enum 'Name'>", "late": 3}


def test_metric_count_limit_is_enforced():
    run = nbdist.start_run()
    with pytest.raises(ValueError, match="limit of 10,000 metrics"):
        nbdist.log(dict.fromkeys(map(str, range(10_001)), 1))
    assert run.metrics == []
