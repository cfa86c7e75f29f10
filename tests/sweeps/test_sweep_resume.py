"""Which trials `resume=True` runs again. The oracle is a file that each trial appends to."""

import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest

import nbdist
from nbdist.cli import main
from nbdist.engine.code_digests import CodeDigester

TRAINING_SOURCE = """
import nbdist
SCALE = 1
def compute_loss(x):
    return SCALE / x
def fit_model(x, y):
    with open("calls", "a") as file:
        file.write(f"{x}{y} ")
    nbdist.log(loss=compute_loss(x) + get_offset())
    return x
"""


@pytest.fixture
def resume_sweep(two_rank_cluster, monkeypatch):
    """A function that resumes a sweep, and returns it with the settings that have run."""
    two_rank_cluster.execute("def get_offset(): return 0")

    def run_trials(x, y="a", source=TRAINING_SOURCE, **options):
        monkeypatch.setitem(sys.modules, "__main__", module := ModuleType("__main__"))
        exec(source, vars(module))
        Path("calls").write_text("")
        options |= {"minimize": "loss", "resume": True, "cluster": two_rank_cluster}
        sweep = nbdist.run_sweep(module.fit_model, {"x": x, "y": list(y)}, **options)
        return sweep, sorted(Path("calls").read_text().split())

    yield run_trials
    two_rank_cluster.execute("del get_offset")


def test_more_values_extend_a_sweep(resume_sweep, capsys):
    first, calls = resume_sweep([4, 1])
    assert "has no completed trial of that name" in capsys.readouterr().out
    assert first.to_pandas()["run.result"].tolist() == [4, 1]
    assert calls == ["1a", "4a"]
    assert resume_sweep([4, 1], source=f"# a comment\n\n{TRAINING_SOURCE}")[1] == []
    sweep, calls = resume_sweep([4, 2, 1], "ab")
    assert calls == ["1b", "2a", "2b", "4b"]
    assert [run.id for run in sweep.runs[:2]] == [run.id for run in first.runs]
    assert (len(sweep.runs), sweep.best_run.params["x"]) == (6, 4)


def test_other_code_space_or_seed_starts_a_new_sweep(resume_sweep, two_rank_cluster, capsys):
    first, _ = resume_sweep([1, 2])
    capsys.readouterr()
    for changes, reason in [
        ({"source": TRAINING_SOURCE.replace("SCALE = 1", "SCALE = 2")}, "SCALE"),
        ({"source": TRAINING_SOURCE.replace("/ x", "* x")}, "compute_loss"),
        ({"seed": 1}, "seed"),
        ({"y": "b"}, ""),
    ]:
        sweep, calls = resume_sweep([1, 2], **changes)
        assert (len(calls), len(sweep.runs), sweep.id != first.id) == (2, 2, True)
        message = capsys.readouterr().out.partition("all trials run: ")[2].partition("\n")[0]
        assert message
        assert reason in message
    assert resume_sweep([1, 2])[0].id == first.id
    two_rank_cluster.execute("def get_offset(): return 1")
    assert resume_sweep([1, 2])[1] == ["1a", "2a"]


def test_fix_runs_only_the_failed_trials(resume_sweep, capsys):
    assert [run.status for run in resume_sweep([0, 1])[0].runs] == ["failed", "finished"]
    fixed_source = TRAINING_SOURCE.replace("/ x", "/ (x or 1)")
    sweep, calls = resume_sweep([0, 1], source=fixed_source)
    assert (calls, [run.status for run in sweep.runs]) == (["0a"], ["finished"] * 2)
    assert "compute_loss changed" in capsys.readouterr().out
    assert resume_sweep([0, 1], source=fixed_source)[1] == []


def test_only_the_newest_sweep_is_fixed_or_exported(resume_sweep, monkeypatch):
    old, _ = resume_sweep([0, 1])
    source = TRAINING_SOURCE.replace("/ x", "* x")
    resume_sweep([0, 2], source=source)
    sweep, calls = resume_sweep([0, 1], source=source.replace("* x", "+ x"))
    assert calls == ["0a", "1a"]

    exported_runs = []
    page = SimpleNamespace(html=b"", note="")
    monkeypatch.setattr(
        "nbdist.cli.export.render_page", lambda runs, *_: exported_runs.extend(runs) or page
    )
    assert main(["export", "fit_model", old.id]) == 0
    assert [run.id for run in exported_runs] == [run.id for run in [*sweep.runs, *old.runs]]


@pytest.mark.slow
def test_hyperparameters_of_objects_count_as_code():
    import torch

    class Config:
        def __init__(self, size):
            self.size = size

    def compute_digest(value):
        digester = CodeDigester()
        digester.add_value("value", value)
        return digester.digests["value"]

    for create_object in (
        Config,
        lambda size: torch.nn.Sequential(torch.nn.Linear(size, 1)),
        lambda size: torch.utils.data.DataLoader([0], batch_size=size),
    ):
        first, same, other = (compute_digest(create_object(size)) for size in [1, 1, 2])
        assert first == same != other
