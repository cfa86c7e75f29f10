"""A trial's run: what the trial's code records in it, and what the store gives back."""

import os
import threading
from array import array
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
from support import read_comet_archive, run_script, wait_until

import nbdist
from nbdist.tracking import store
from nbdist.tracking.lifecycle import flush_runs
from nbdist.tracking.loggers import loggers
from nbdist.tracking.outcome import RESULT_PATH, SweepPosition
from nbdist.tracking.trials import begin_trial_run, finish_trial_run

SECRET = "hf_" + "aB3" * 12


def load_stored_run(run):
    return store.load_run(store.get_run_path(run.id))


def test_stored_trials_are_filtered_and_compared():
    outcomes = [("finished", 3), ("pruned", 1), ("failed", 0), ("finished", np.nan)]
    descriptor_count = psutil.Process().num_fds()
    for number, (status, loss) in enumerate(outcomes * 10):
        run = begin_trial_run("trial", {"lr": number}, SweepPosition("s1", number), world_size=1)
        run.append_points(("loss", 0), array("d", [0, 0, loss]), "metric")
        finish_trial_run(run, status, f"\x1b[31mValueError\x1b[0m: {SECRET}" * (status == "failed"))
    finish_trial_run(begin_trial_run("empty", {}, SweepPosition("s2", 0), world_size=1), "finished")
    flush_runs(60)
    assert psutil.Process().num_fds() <= descriptor_count

    runs = nbdist.runs(sweep=" S1 ")
    stored_runs = list(map(load_stored_run, runs))
    assert [run.sweep for run in stored_runs] == [("s1", number) for number in range(40)]
    assert [run.traceback for run in stored_runs[:3]] == ["", "", "ValueError: <hidden>"]
    assert runs.find_best_run(minimize="loss").sweep.number == 0
    assert runs[1:4].find_best_run(maximize="loss").status == "pruned"
    assert len(nbdist.runs(status="Pruned")) == 10
    assert [run.name for run in nbdist.runs(sweep=SweepPosition("s2", 5))] == ["empty"]
    with pytest.raises(TypeError, match="sweep must be a sweep or its id"):
        nbdist.runs(sweep=1)


def test_trial_waits_only_for_uploads_of_much_earlier_trials(monkeypatch):
    writers = [Mock() for _ in range(12)]
    logger = Mock(create_writer=Mock(side_effect=writers))
    logger.parse_options.return_value.get_rank_key.return_value = "key"
    monkeypatch.setitem(loggers, "mock", logger)
    for number in range(12):
        position = SweepPosition("s1", number)
        run = begin_trial_run("trial", {}, position, world_size=1, loggers={"mock": True})
        finish_trial_run(run, "finished")
    assert all(writer.mark_complete.called for writer in writers)
    assert [writer.wait_until_sent.called for writer in writers] == [True] * 4 + [False] * 8
    flush_runs(60)
    assert [writer.wait_for_upload.called for writer in writers] == [False] * 4 + [True] * 8


def test_training_code_uses_only_its_trials_run(two_rank_cluster, tmp_path):
    (path := tmp_path / "notes.txt").write_text("notes")

    def fit_model(lr):
        with nbdist.start_run(f"lr {lr}", params={"lr": 9, "width": 4}) as run:
            assert run.params["lr"] == lr
            run.params["depth"] = 2
            nbdist.log(loss=lr + nbdist.rank(), reply=nbdist.Text(str(lr)))
        nbdist.end_run()
        assert nbdist.last_run() is run
        run.params["lr"] = 9
        nbdist.log(loss=0)
        nbdist.log_artifact(path)
        with pytest.raises(nbdist.NbdistError, match="a trial logs to its own run"):
            nbdist.start_run(resume="20250101-000000.000000-00000000")

    two_rank_cluster.execute("outer_run = nbdist.start_run('outer'); nbdist.log(loss=5)")
    outer_run = nbdist.last_run()
    sweeps = [
        nbdist.run_sweep(fit_model, {"lr": [1, 2]}, ranks_per_trial=size, cluster=two_rank_cluster)
        for size in (1, 2)
    ]
    two_rank_cluster.execute("outer_run.params['late'] = 1; nbdist.log(loss=6); nbdist.end_run()")

    assert (outer_run.params, outer_run.series("loss", 1)[1].tolist()) == ({"late": 1}, [5, 6])
    assert len(nbdist.runs()) == 5
    for size, sweep in enumerate(sweeps, 1):
        for lr, run in zip([1, 2], map(load_stored_run, sweep.runs), strict=True):
            assert (run.name, run.status, run.result) == (f"lr {lr}", "finished", None)
            assert run.params == {"lr": lr, "width": 4, "depth": 2}
            assert run.ranks("loss") == sorted(run.activity) == list(range(size))
            assert run.series("loss", size - 1)[1].tolist() == [lr + size - 1, 0]
            assert [text.text for _, text in run.get_media("reply")] == [str(lr)]
            assert run.artifact_paths["notes.txt"].read_text() == "notes"


def test_result_is_unpickled_only_on_access(two_rank_cluster, tmp_path):
    marker_path = tmp_path / "unpickled"

    class Marker:
        def __reduce__(self):
            return os.mkdir, (marker_path,)

    def fit_model(kind):
        class Model:
            weights = np.arange(3_000_000.0).reshape(3, -1).T  # several chunks, in Fortran order

            def predict_value(self):
                return self.weights[-1].tolist()

        nbdist.log(loss=1)
        return {"model": Model(), "marker": Marker(), "lock": threading.Lock()}[kind]

    space = {"kind": ["model", "marker", "lock"]}
    _, marker_run, lock_run = nbdist.run_sweep(fit_model, space, cluster=two_rank_cluster).runs
    assert (lock_run.status, lock_run.result, lock_run.latest("loss")) == ("failed", None, {0: 1})
    assert "the lock that it returned cannot be pickled" in lock_run.traceback

    process = run_script(
        "import nbdist\nruns = nbdist.runs(); runs.to_pandas()\n"
        "print(nbdist.runs(params={'kind': 'model'})[0].result.predict_value())"
    )
    assert "[999999.0, 1999999.0, 2999999.0]" in process.stdout
    assert not marker_path.exists()
    assert marker_run.result is None
    assert marker_path.exists()
    (marker_run.files.directory / RESULT_PATH).write_bytes(b"")
    with pytest.raises(nbdist.NbdistError, match="deleted or truncated"):
        marker_run.result  # noqa: B018


@pytest.mark.slow
def test_trial_has_its_own_checkpoints_and_returns_its_model(private_cluster):
    def fit_model(lr):
        import torch

        nbdist.torch.init()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
        assert nbdist.torch.load_checkpoint(model=model) is None
        torch.nn.init.constant_(model.module.weight, lr)
        nbdist.torch.save_checkpoint(model=model, step=1)
        torch.nn.init.zeros_(model.module.weight)
        assert nbdist.torch.load_checkpoint(model=model)["step"] == 1
        return model

    sweep = nbdist.run_sweep(fit_model, {"lr": [1, 2]}, ranks_per_trial=2, cluster=private_cluster)
    assert [next(run.result.parameters()).item() for run in sweep.runs] == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("is_in_trial", [True, False])
def test_each_trial_has_its_comet_experiment(two_rank_cluster, tmp_path, capsys, is_in_trial):
    def fit_model(lr):
        nbdist.log(loss=lr)
        nbdist.start_run(params={"width": 4}, comet=True)

    options = {} if is_in_trial else {"comet": True}
    sweep = nbdist.run_sweep(fit_model, {"lr": [1, 2]}, cluster=two_rank_cluster, **options)
    wait_until(lambda: "nbdist Comet" not in [thread.name for thread in threading.enumerate()], 60)
    assert len(list(tmp_path.glob(".cometml-runs/*.zip"))) == 2
    for lr, run in zip([1, 2], sweep.runs, strict=True):
        metrics, messages = read_comet_archive(tmp_path, run.logger_keys[0]["comet"])
        assert metrics == {"loss/rank0": [(0, lr)]}
        assert f"'paramName': 'lr', 'paramValue': {lr}" in str(messages)
        assert "'paramName': 'width', 'paramValue': 4" in str(messages)
    assert capsys.readouterr().out.count("comet upload") == 1
