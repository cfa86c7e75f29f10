"""The notebooks in notebooks/ run, and produce the results that their text describes."""

import re
import subprocess
import sys
from copy import deepcopy

import nbformat
import pytest
from nbclient import NotebookClient
from support import ROOT, read_comet_archive, split_lines_by_rank

import nbdist

pytestmark = pytest.mark.slow


def run_tutorial(name):
    """Executes each cell twice, checks that a plot was drawn, and returns the first outputs."""
    notebook = nbformat.read(ROOT / f"notebooks/{name}.ipynb", as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    notebook.cells = [copy for cell in cells for copy in (cell, deepcopy(cell))]
    NotebookClient(notebook).execute()
    outputs = [output for cell in cells for output in cell.outputs]
    assert "image/png" in str(outputs)
    return outputs


def test_quickstart(tmp_path):
    html_path = tmp_path / "page.html"
    command = [
        sys.executable,
        ROOT / "scripts/demo.py",
        ROOT / "notebooks/01_quickstart.ipynb",
        html_path,
    ]
    stdout = subprocess.check_output(command, text=True)
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", stdout)[1]) > 95
    metrics, _ = read_comet_archive(tmp_path, re.search(r"Comet key: (\w+)", stdout)[1])
    assert len(metrics["loss/rank1"]) == 100
    assert html_path.read_text().count('src="data:image/png') == 2


def test_quickstart_cells_can_be_repeated():
    assert re.search(r"Comet key: \w{32}", str(run_tutorial("01_quickstart")))


def test_breaking_things():
    outputs = run_tutorial("02_breaking_things")
    errors = [output.evalue for output in outputs if output.output_type == "error"]
    expected_causes = ["ZeroDivision", "a bad batch", "nbdist.join()", "Mismatch", "deadlocked"]
    expected_causes += ["timed out", "signal 9"]
    for cause, error in zip(expected_causes, errors, strict=True):
        assert cause in error
    stdout = "".join(output.get("text", "") for output in outputs)
    assert "[42. 42. 42.]" in split_lines_by_rank(stdout)[2]


def test_comparing_runs():
    output_text = str(run_tutorial("03_comparing_runs"))
    assert "The best run: lr 0.3" in output_text
    assert "Rank 1 is the straggler" in output_text


def test_data_parallelism():
    assert str(run_tutorial("04_data_parallelism")).count("Same weights: True") == 3


def test_lightning():
    output_text = str(run_tutorial("05_lightning"))
    assert float(re.search(r"After 390 steps: ([\d.]+)%", output_text)[1]) > 85
    assert "Same experiment: True" in output_text


def test_algorithms():
    stdout = "".join(output.get("text", "") for output in run_tutorial("06_algorithms"))
    accuracies = dict(re.findall(r"\] ([\w ]+): ([\d.]+)% right", stdout))
    assert len(accuracies) == 7
    assert min(map(float, accuracies.values())) > 85
    synchronous_steps, asynchronous_steps = (
        sorted(map(int, re.findall(rf"{name}: (\d+) steps", stdout)))
        for name in ("gradient_allreduce", "async")
    )
    assert synchronous_steps[0] == synchronous_steps[-1]
    assert asynchronous_steps[0] < asynchronous_steps[-1]


@pytest.mark.usefixtures("cluster_registry")
def test_long_runs():
    outputs = run_tutorial("07_long_runs")
    stdout = "".join(output.get("text", "") for output in outputs)
    assert re.search(r"Starting at step (40|80)", stdout)  # the second write may be unfinished
    for line in "Same weights: True", "Both ranks have the model: True", "Still here: 43":
        assert line in stdout
    assert "False" not in stdout
    assert not nbdist.list_clusters()


def test_sweeps():
    output_text = str(run_tutorial("08_sweeps"))
    assert float(re.search(r"The best trial: .*?, ([\d.]+)% right", output_text)[1]) > 85
    assert re.search(r"20 of 20 trials \(\d+ finished, \d+ pruned\)", output_text)
    assert "3 of 3 trials (2 finished, 1 failed)" in output_text
    assert "4 of 4 trials (4 finished)" in output_text
    assert "neighbors: 5 of 5 trials (5 finished)" in output_text
    assert "[178, 182, 177, 183, 181, 182, 181, 179, 174, 180]" in output_text
