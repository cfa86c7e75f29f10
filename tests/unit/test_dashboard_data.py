"""The dashboard's table, groups, media and following, without a browser."""

import gc
import json
import math
import subprocess
import sys
import threading
import weakref
from array import array

import numpy as np
import pytest
from support import wait_until
from traitlets import TraitError

import nbdist
from nbdist import Run
from nbdist.display.charts.data.media import MediaFeed
from nbdist.display.charts.data.run_params import format_rounded_param_values, is_seed_param
from nbdist.display.charts.data.run_table import RunTable, infer_direction


def create_loss_run(*values_by_rank, **params):
    points = {
        ("loss", rank): array("d", [x for step, y in enumerate(values) for x in (step, 0, y)])
        for rank, values in enumerate(values_by_rank)
    }
    return Run(points=points, params=params)


def read_update(dashboard):
    return json.loads(dashboard.update["json"])


@pytest.mark.parametrize(
    ("direction", "metrics"),
    [
        ("min", ["loss", "val/perplexity", "top1_error", "reward_loss", "lr", "secondsPerStep"]),
        ("max", ["val/Accuracy", "eval_f1", "mAP", "top5", "valAcc", "tokens_per_second"]),
    ],
)
def test_direction_follows_the_name(direction, metrics):
    assert {infer_direction(metric) for metric in metrics} == {direction}


def test_seeds_are_recognized_by_name():
    names = ["seed", "data_seed", "SEED", "initSeed", "random_state", "seeded", "lr"]
    assert [is_seed_param(("a", name)) for name in names] == [True] * 5 + [False] * 2


def test_table_has_differing_params_and_sends_only_changed_rows():
    runs = [
        create_loss_run([4, 2, math.nan], [6, 4, 5], width=8, optimizer={"lr": 1, "beta": 0.9}),
        create_loss_run([math.inf], width=8.0, optimizer={"lr": "1", "beta": 0.9}, extra=None),
    ]
    table, directions = RunTable(), {"loss": "min"}
    update = table.build_update(dict.fromkeys(runs, 0), directions)
    assert update["params"] == ["optimizer.lr", "extra"]
    assert [row["params"] for row in update["rows"]] == [["1", ""], ["'1'", "None"]]
    assert update["rows"][0]["metrics"] == [{"last": "NaN", "min": 3, "max": 5}]
    json.dumps(update, allow_nan=False)

    runs[1].points["loss", 0].extend([1, 0, 7])
    update = table.build_update({runs[0]: 0, runs[1]: 1}, directions, is_complete=False)
    assert [(row["number"], row["metrics"][0]["last"]) for row in update["rows"]] == [(2, 7)]
    update = table.build_update({runs[0]: 0}, directions, hidden_ranks={0}, is_complete=False)
    assert (update["ids"], update["rows"][0]["metrics"][0]["min"]) == ([runs[0].id], 4)


def test_groups_are_means_of_the_runs_means():
    dashboard = nbdist.dashboard(
        create_loss_run([0, 2], [2, 4], [4, 6], lr=1, seed=0),
        create_loss_run([10, 20], lr=1, seed=1),
        create_loss_run([7, 7], lr=2, seed=0),
    )

    def read_lines():
        [panel] = dashboard.figure.axes
        labels = [text.get_text().partition(":")[0] for text in panel.texts]
        return dict(zip(labels, (list(line.get_ydata()) for line in panel.lines), strict=True))

    dashboard.group_by.value = True
    assert read_lines() == {"lr=1 (2 runs)": [6, 12], "lr=2 (1 run)": [7, 7]}
    dashboard.group_by.value = "seed"
    assert read_lines() == {"seed=0 (2 runs)": [4.5, 5.5], "seed=1 (1 run)": [10, 20]}
    dashboard.axis.value = " time"
    assert dashboard.axis.value == "Time"
    for control, value in [
        (dashboard.group_by, ["rate"]),
        (dashboard.metrics, ["rate"]),
        (dashboard.smoothing, "rate"),
        (dashboard.best, {"loss": "rate"}),
    ]:
        with pytest.raises(TraitError, match=r"must .*, got .*'rate'"):
            control.value = value


def test_media_updates_have_only_the_selected_step():
    run = nbdist.start_run("media")
    for step in 0, 10, 20:
        nbdist.log(reply=nbdist.Text(f"text {step}"), step=step)
    nbdist.log(weights=nbdist.Histogram(np.arange(5000), bins=5000))
    nbdist.end_run()
    feed, runs = MediaFeed(), {"run": run}
    reply, weights = feed.build_update(runs)["sections"]
    assert (reply["steps"], [card["content"]["text"] for card in reply["cards"]]) == (
        [0, 10, 20],
        ["text 20"],
    )
    histogram = weights["cards"][0]["content"]
    assert (sum(histogram["counts"]), histogram["edges"][-1]) == (5000, 4999)
    assert feed.build_update(runs) is None
    feed.select_media("reply", {"isOpen": True, "step": 15, "rank": None})
    [section] = feed.build_update(runs)["sections"]
    assert [card["content"]["text"] for card in section["cards"]] == ["text 10"]


@pytest.mark.slow
def test_dashboard_follows_another_process_and_leaves_nothing():
    script = """import nbdist
nbdist.start_run("other"); nbdist.log(loss=3); input(); nbdist.log(loss=1); nbdist.end_run()"""
    dashboard = nbdist.dashboard()
    assert dashboard.model_id  # connects it, as a display does
    [thread] = [thread for thread in threading.enumerate() if thread.name == "nbdist dashboard"]

    def read_rows():
        rows = read_update(dashboard)["table"]["rows"]
        return [(row["status"], [cell["last"] for cell in row["metrics"]]) for row in rows]

    try:
        with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as writer:
            wait_until(lambda: read_rows() == [("running", [3])])
            given_dashboard = nbdist.dashboard(nbdist.runs())
            writer.communicate(b"\n")
        wait_until(lambda: read_rows() == [("finished", [1])])
        given_dashboard.reload()
        assert list(given_dashboard.figure.axes[0].lines[0].get_ydata()) == [3, 1]
        revision = dashboard.update["revision"]
        nbdist.runs()[0].delete()
        wait_until(lambda: read_rows() == [])
        assert dashboard.update["revision"] == revision + 1
        given_dashboard.reload()
        assert given_dashboard.figure is None
    finally:
        dashboard.close()
    thread.join()
    references = [weakref.ref(dashboard), weakref.ref(given_dashboard)]
    dashboard = given_dashboard = None
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_sampled_parameters_are_rounded_and_stay_distinct():
    values = [0.021717916796230616, 0.021719, 1.0, "a long name of a schedule"]
    params_by_run = [*({("lr",): value} for value in values), {}]
    texts = format_rounded_param_values(params_by_run, ("lr",))
    assert texts == ["0.021718", "0.021719", "1.0", "a long name of a schedule", ""]
