"""`nbdist export` stays within `--max-size`."""

from pathlib import Path

import numpy as np

import nbdist
from nbdist.cli import main


def test_export_enforces_its_size(capsys):
    with nbdist.start_run("noise"):
        for _ in range(20):
            nbdist.log(loss=1, image=nbdist.Image(np.random.rand(128, 128, 3)))

    assert main(["export", "noise", "--max-size", "0.01"]) == 1
    assert "raise --max-size" in capsys.readouterr().err
    assert not Path("runs.html").exists()

    assert main(["export", "noise", "--max-size", "0.5"]) == 0
    assert 300_000 < Path("runs.html").stat().st_size <= 500_000
    assert "media values were left out" in capsys.readouterr().out
