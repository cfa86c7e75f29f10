"""What a sweep shows: as text, as a saved notebook's outputs, and as the widget's messages."""

import json
import math
import re
from array import array
from dataclasses import replace
from pathlib import Path

import pytest
from support import Kernel

import nbdist
from nbdist import Run
from nbdist.display.charts.data.trials import SweepTrials
from nbdist.display.charts.sweep.summary import format_progress_text
from nbdist.display.charts.sweep.updates import SweepEncoder
from nbdist.display.output.terminal import TerminalObserver
from nbdist.protocol.sweeps import SWEEP_TYPE, TRIAL_OUTPUT_TYPE, SweepProgress
from nbdist.tracking.outcome import SweepPosition


def create_run(number, loss, status="finished", **params):
    points = {("loss", 0): array("d", [0, 0, 100, 1, 1, loss])}
    sweep = SweepPosition("id", number)
    return Run(f"tune trial {number}", params, status, points=points, sweep=sweep)


def create_progress(trial_count, **fields):
    return SweepProgress("id", "tune", trial_count, "loss", True, **fields)


def decode_update(encoder):
    is_snapshot, message = encoder.encode_update(is_final=False)
    update = json.loads(message["json"])
    labels = [line["label"] for line in update["header"]["panels"][0]["lines"]]
    return is_snapshot, update, labels


def test_script_gets_bounded_output_one_traceback_and_a_table(two_rank_cluster, capsys):
    def fit_model(x):
        print(*(f"line {index}" for index in range(50)), sep="\n")
        print("old\rnew", end="")
        if x in (3, 4):
            raise ValueError("bad x")
        nbdist.log(loss=math.nan if x == 0 else abs(x - 2))

    nbdist.run_sweep(fit_model, {"x": list(range(6))}, minimize="loss", cluster=two_rank_cluster)
    stdout, stderr = capsys.readouterr()
    assert stdout.count("[trial ") == 15
    log_lines = Path(re.search(r"All output is in (.+)", stdout)[1]).read_text().splitlines()
    texts = ["new", *(f"line {index}" for index in range(50))]
    assert sorted(log_lines) == sorted(f"[trial {n}] {text}" for n in range(6) for text in texts)
    assert stderr.count("Traceback") == 1
    assert "fit_model: 6 of 6 trials (4 finished, 2 failed) in " in stdout
    assert re.findall(r"^(\d)( \*)? +(?:finished|failed)", stdout, re.MULTILINE) == [
        ("2", " *"),
        *((number, "") for number in "15034"),
    ]
    assert stdout.endswith("Trials 3, 4 failed: rank 0 raised ValueError: bad x\n")

    nbdist.run_sweep(lambda x: (x - 2) ** 2 / 4, {"x": [1, 2]}, cluster=two_rank_cluster)
    assert re.search(r"run\.result +x\n1 +finished +0 +2\n0 .* 0\.25", capsys.readouterr().out)


def test_displays_beyond_the_first_few_are_saved_to_files(capsys):
    observer = TerminalObserver(True, [0])
    observer.on_display(0, SWEEP_TYPE, {"progress": create_progress(4)})
    for number in range(4):
        content = {"data": {"text/html": f"<b>figure {number}</b>", "text/plain": "figure"}}
        event = {"number": number, "rank": 1, "kind": "display_data", "content": content}
        observer.on_display(0, TRIAL_OUTPUT_TYPE, event)
    observer.close()
    stdout = capsys.readouterr().out
    assert stdout.count(", rank 1] figure") == 3
    assert Path(re.search(r"It is in (.+)", stdout)[1]).read_text() == "<b>figure 3</b>"


def test_time_left_ignores_resumed_trials(monkeypatch):
    monkeypatch.setattr("time.time", lambda: 1020)
    counts = {"finished": 53, "pruned": 1}
    progress = create_progress(
        60, status_counts=counts, running_numbers=(54, 55), start_time=1000, resumed_count=50
    )
    assert format_progress_text(progress) == (
        "tune: 54 of 60 trials (53 finished, 1 pruned, 2 running), about 20 s left"
    )


def test_scatter_axes_suit_their_values():
    statuses = ["finished", "finished", "pruned", "failed", "running"]
    runs = [
        create_run(
            n, [1, math.nan, 3, 4, 5][n], status, lr=10.0**-n, depth=n, norm=[None, 8][n % 2]
        )
        for n, status in enumerate(statuses)
    ]
    progress = create_progress(5, parameter_names=("lr", "depth", "norm"))
    trials = SweepTrials(replace(progress, best_run_ids=(runs[0].id,)), runs)
    scatter = decode_update(SweepEncoder(trials))[1]["scatter"]
    assert scatter["kinds"] == ["failed", "pruned", "finished", "best"]
    assert scatter["result"]["values"] == [None, 3, None, 1]
    assert [tuple(axis.values()) for axis in scatter["params"]] == [
        ("lr", [0.001, 0.01, 0.1, 1], True, None),
        ("depth", [3, 2, 1, 0], False, None),
        ("norm", [0, 1, 0, 1], False, ["8", "None"]),
    ]
    runs = [create_run(n, n, lr=lr) for n, lr in enumerate([0.1, 0.5, 0.9])]
    trials = SweepTrials(replace(progress, log_parameter_names=("lr",)), runs)
    assert decode_update(SweepEncoder(trials))[1]["scatter"]["params"][0]["isLog"]


def test_changes_accumulate_until_the_next_snapshot_and_lines_are_bounded():
    runs = [create_run(number, number, x=number) for number in range(1000)]
    trials = SweepTrials(create_progress(1002), runs)
    encoder = SweepEncoder(trials)
    is_snapshot, update, labels = decode_update(encoder)
    assert (is_snapshot, len(update["table"]["rows"])) == (True, 1000)
    assert labels == [f"trial {number}" for number in (*range(100), *range(900, 1000))]
    for number in 1000, 1001:
        trials.update_run(create_run(number, 0, "running", x=number))
        is_snapshot, update, labels = decode_update(encoder)
    assert not is_snapshot
    assert [row["name"] for row in update["table"]["rows"]] == labels
    assert labels == ["trial 1000", "trial 1001"]


@pytest.mark.slow
@pytest.mark.usefixtures("cluster_registry")
def test_kernel_shows_a_sweep_again_without_plots_and_after_attaching(private_kernel, tmp_path):
    def read_html(reply):
        contents = reply.get_contents("display_data", "update_display_data")
        return "".join(content["data"].get("text/html", "") for content in contents)

    start_line = "%distributed start -n 2 --name view --detach"
    private_kernel.run_checked(f"{start_line}\nimport os, time\nspace = {{'x': [3, 1, 2]}}")
    cell = "%%distributed --sweep space --minimize loss --no-plot\nnbdist.log(loss=x)"
    reply = private_kernel.run_checked(cell)
    assert re.search(r"1 \* +finished +1 +1\n2 ", reply.text)
    assert not read_html(reply)
    reply = private_kernel.run_checked("nbdist.get_last_sweep()")
    assert "data:image/png" in read_html(reply)
    assert re.search(r"1 \* +finished +1 +1\n2 ", reply.displays[-1])

    private_kernel.run_checked("""
        def fit_model(x):
            nbdist.log(loss=x)
            while x == 2 and not os.path.exists("proceed"):
                time.sleep(0.02)

        sweep = nbdist.run_sweep(fit_model, space, minimize="loss", background=True)
    """)
    private_kernel.manager.shutdown_kernel(now=True)
    with Kernel(tmp_path) as kernel:
        reply = kernel.run_checked(f"{start_line}\nopen('proceed', 'w').close()\n%distributed wait")
    assert "fit_model: 3 of 3 trials (3 finished) in" in read_html(reply)
    assert any(re.search(r"1 \* +finished +1 +1\n2 .*\n0 ", text) for text in reply.displays)
